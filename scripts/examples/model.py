"""Models of your own, for `mlxcluster train --model scripts/examples/model.py:convnet`.

Each is made for the rank's framework, and the two versions can share a job.
"""


def convnet(backend, channels, height, width, classes):
    """Images to a logit for each class."""
    pool = (height // 2, width // 2)
    if backend == "torch":
        from torch import nn

        norm, flatten = nn.BatchNorm2d(16), nn.Flatten()
    else:
        from mlx import nn

        norm, flatten = nn.BatchNorm(16), lambda x: x.transpose(0, 3, 1, 2).flatten(1)
    return nn.Sequential(
        nn.Conv2d(channels, 16, 5, padding=2),
        norm,
        nn.ReLU(),
        nn.MaxPool2d(2),
        flatten,  # In torch's order, so that the next layer's weights mean the same.
        nn.Linear(16 * pool[0] * pool[1], classes),
    )


def bigram(backend, vocab_size):
    """Token ids to the logits of each next token."""
    if backend == "torch":
        from torch import nn
    else:
        from mlx import nn
    return nn.Sequential(nn.Embedding(vocab_size, 32), nn.ReLU(), nn.Linear(32, vocab_size))
