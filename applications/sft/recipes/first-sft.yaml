# What a run uses when it names no data: the bundled sample, for a minute or so on a CPU.
algo: sft
epochs: 2
val_examples: 12
