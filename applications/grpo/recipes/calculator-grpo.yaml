# Word problems with a calculator, for a model that the recipe calculator-sft has taught to call it:
#   mlxcluster train --config calculator-grpo --model runs/sft/latest --out runs/grpo
algo: grpo
data: calculator
tools: calculator
reward: correct
max_tool_calling_iterations: 2
max_tokens: 96
steps: 32
prompts_per_step: 6
group_size: 4
lr: 0.0005
lr_schedule: linear
val_examples: 48
val_steps: 8
