"""An MLX training loop on a fleet, compiled. The lines that a lone script lacks are marked.

mlxcluster run scripts/examples/train_mlx.py --local mlx,mlx
"""

from functools import partial

import mlx.core as mx
from mlx import nn, optimizers
from task import BATCH_SIZE, EPOCHS, IMAGES, LABELS, LR

import mlxcluster


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, kernel_size=3)
        self.head = nn.Linear(4 * 6 * 6, 4)

    def __call__(self, images: mx.array) -> mx.array:
        features = nn.relu(self.conv(images)).transpose(0, 3, 1, 2)  # In torch's order.
        return self.head(features.flatten(1))


def main() -> None:
    group = mlxcluster.init()  # <-
    model, optimizer = Net(), optimizers.SGD(LR)
    model.update(group.broadcast(model.trainable_parameters(), model=model))  # <-
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    # A collective needs values, so it stands between two compiled functions, not inside one.
    @partial(mx.compile, inputs=state, outputs=state)
    def gradient(images: mx.array, labels: mx.array) -> tuple[mx.array, dict]:
        def loss() -> mx.array:
            return nn.losses.cross_entropy(model(images), labels, reduction="mean")

        return nn.value_and_grad(model, loss)()

    @partial(mx.compile, inputs=state, outputs=state)
    def update(grads: dict) -> None:
        optimizer.update(model, grads)

    sampler = mlxcluster.Sampler(group, len(LABELS), batch_size=BATCH_SIZE)  # <-
    for epoch in range(1, EPOCHS + 1):
        for batch in sampler:
            _, grads = gradient(mx.array(IMAGES[batch]), mx.array(LABELS[batch]))
            update(group.average_gradients(grads, weight=batch.weight, model=model))  # <-
            mx.eval(state)
        loss = nn.losses.cross_entropy(model(mx.array(IMAGES)), mx.array(LABELS), reduction="mean")
        mlxcluster.report(epoch=epoch, loss=loss)


if __name__ == "__main__":
    main()
