# Reddit summaries, length first and then ROUGE-L too: mlxcluster train --config staged-summaries
algo: grpo
data: mlabonne/smoltldr
task: summarize
reward: [length, "rouge_l:8@11-"]
target_tokens: 32
max_tokens: 64
steps: 150
prompts_per_step: 4
lr: 3.0e-4
lr_schedule: cosine
val_steps: 25
keep_best: true
