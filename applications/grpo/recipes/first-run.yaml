# What a run uses when it names no data: the bundled sample, sized for a few minutes on a CPU.
algo: grpo
steps: 16
target_tokens: 24
max_tokens: 48
val_examples: 12
