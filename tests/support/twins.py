"""One small network as an MLX module and as a torch one, with other random weights each time."""


def convolutional(backend, dropout=0.0):
    """For images of 2 x 6 x 6, channels first, and 3 classes."""
    if backend == "torch":
        from torch import nn

        features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        return nn.Sequential(nn.Identity(), features, nn.Dropout(dropout), nn.Linear(64, 3))

    from mlxcluster.backends.mlx.setup import nn

    def flatten(x):
        return x.transpose(0, 3, 1, 2).flatten(1)

    def channels_last(x):
        return x.transpose(0, 2, 3, 1)

    features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm(4), nn.ReLU(), flatten)
    return nn.Sequential(channels_last, features, nn.Dropout(dropout), nn.Linear(64, 3))
