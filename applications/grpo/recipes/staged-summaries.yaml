# Reddit summaries, length first and then ROUGE-L too: mlxcluster train --config staged-summaries
algo: grpo
data: mlabonne/smoltldr
task: summarize
reward: [length, "rouge_l:10@4-"]
target_tokens: 28
max_tokens: 48
steps: 60
prompts_per_step: 4
group_size: 16
micro_batch: 16
temperature: 0.7
lr: 1.2e-3
warmup_steps: 3
lr_schedule: cosine
val_examples: 32
val_steps: 20
keep_best: true
