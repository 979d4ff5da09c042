# Reddit summaries, length first and then ROUGE-L too: mlxcluster train --config staged-summaries
algo: grpo
data: mlabonne/smoltldr
task: summarize
reward: [length, "rouge_l:10@4-"]
target_tokens: 28
max_tokens: 48
steps: 40
prompts_per_step: 4
temperature: 0.8
lr: 7.0e-4
lr_schedule: cosine
val_examples: 16
val_steps: 20
keep_best: true
