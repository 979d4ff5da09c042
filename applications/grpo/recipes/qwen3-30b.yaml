# Reddit summaries with Qwen3-30B-A3B in 4 bits, on three 16 GB Macs:
#   mlxcluster train --config qwen3-30b -n 3
# docs/pipelines.md has the memory that each node needs.
algo: grpo
model: mlx-community/Qwen3-30B-A3B-Instruct-2507-4bit
data: trl-lib/tldr
task: summarize
max_prompt_tokens: 512
max_tokens: 96
lr: 1.0e-4
warmup_steps: 10
prompts_per_step: 6
steps: 200
