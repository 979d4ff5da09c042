# Word problems for the default model, sized for a CPU: mlxcluster train --config distill-arithmetic
algo: distill
teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
task: arithmetic
data: arithmetic
# Under the task's own prompt, this teacher often answers with a bare number, and gets it wrong.
system_prompt: Write the calculation that solves the problem, as in 3 + 4 = 7.
steps: 30
prompts_per_step: 1
group_size: 4
max_tokens: 32
temperature: 0.7
lr: 0.001
val_examples: 8
