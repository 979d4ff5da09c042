# Reddit summaries with LFM2.5-350M, for a Mac or a GPU: mlxcluster train --config lfm2.5-350m
algo: grpo
model: LiquidAI/LFM2.5-350M
data: mlabonne/smoltldr
task: summarize
reward: [length, rouge_l]
target_tokens: 64
max_tokens: 128
lora_rank: 16
lora_alpha: 32
lr: 1.0e-4
lr_schedule: cosine
warmup_steps: 10
kl_beta: 1.0e-4
prompts_per_step: 4
epochs: 1
