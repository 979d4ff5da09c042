# The step that fits a word problem, on the pairs that scripts/bench/dpo_result.py makes of GSM8K.
algo: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: none
dtype: fp32
steps: 12
batch_size: 4
lr: 2.0e-4
warmup_steps: 2
val_examples: 80
val_steps: 6
checkpoint_steps: 6
