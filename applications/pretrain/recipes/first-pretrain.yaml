# What a run uses when it names no data: the bundled sample, for half a minute or so on a CPU.
algo: pretrain
epochs: 5
