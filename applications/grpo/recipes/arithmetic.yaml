# Word problems with a checkable answer, for the default model: mlxcluster train --config arithmetic
algo: grpo
task: arithmetic
data: arithmetic
steps: 60
prompts_per_step: 4
val_examples: 64
val_steps: 20
keep_best: true
