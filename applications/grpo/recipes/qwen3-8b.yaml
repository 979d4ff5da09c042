# Reddit summaries with Qwen3-8B in 4 bits: mlxcluster train --config qwen3-8b
# docs/pipelines.md has the memory that each node needs.
algo: grpo
model: mlx-community/Qwen3-8B-4bit
chat_template_kwargs: '{"enable_thinking": false}'
data: trl-lib/tldr
task: summarize
max_prompt_tokens: 512
max_tokens: 96
lr: 1.0e-4
warmup_steps: 10
prompts_per_step: 4
steps: 200
