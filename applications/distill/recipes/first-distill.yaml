# What a run uses when it names no data: a few steps on the bundled sample.
algo: distill
steps: 10
val_examples: 8
