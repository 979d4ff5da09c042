# What a run uses when it names no data. --data takes a folder of MNIST's IDX files instead.
algo: classify
model: lenet
data: ylecun/mnist
epochs: 2
