"""A module of your own, of either framework, under any algorithm.

mlxcluster run scripts/examples/fit.py --local mlx,torch,mlx pipeline
"""

import sys

from task import IMAGES, LABELS

import mlxcluster

if mlxcluster.init().backend == "mlx":
    from mlx import nn
    from mlx.nn.losses import cross_entropy
else:
    from torch import nn
    from torch.nn.functional import cross_entropy

inputs = IMAGES.reshape(len(IMAGES), -1)
layers = [nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)]
model, parallel = nn.Sequential(*layers), sys.argv[1] if sys.argv[1:] else "dp"
mlxcluster.fit(model, cross_entropy, (inputs, LABELS), parallel=parallel, steps=100)
