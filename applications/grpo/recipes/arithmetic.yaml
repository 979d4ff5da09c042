# Word problems with a checkable answer, for the default model: mlxcluster train --config arithmetic
algo: grpo
task: arithmetic
data: arithmetic
steps: 30
prompts_per_step: 4
max_tokens: 64
temperature: 0.7
val_examples: 32
val_steps: 10
keep_best: true
