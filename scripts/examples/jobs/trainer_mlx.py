"""The Trainer with an MLX model, whose data is a list of batches.

python scripts/examples/jobs/trainer_mlx.py --devices 2
"""

import argparse

import mlx.core as mx
from mlx import nn, optimizers

import mlxcluster


class Classifier(mlxcluster.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch: tuple[mx.array, mx.array], batch_idx: int) -> mx.array:
        points, labels = batch
        return nn.losses.cross_entropy(self.layers(points), labels, reduction="mean")

    def validation_step(self, batch: tuple[mx.array, mx.array], batch_idx: int) -> None:
        points, labels = batch
        self.log("val_accuracy", (self.layers(points).argmax(1) == labels).mean())

    def configure_optimizers(self) -> optimizers.Optimizer:
        return optimizers.SGD(0.2, momentum=0.9)


parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--nodes", type=int, default=1)
flags = parser.parse_args()

mx.random.seed(0)
batches = [(x, (x.prod(1) > 0).astype(mx.int32)) for x in mx.random.normal((10, 50, 2))]

model = Classifier()
trainer = mlxcluster.Trainer(max_epochs=4, devices=flags.devices, num_nodes=flags.nodes)
trainer.fit(model, batches[:8], batches[8:])

norm = mx.linalg.norm(model.layers.layers[0].weight).item()
print(f"Accuracy {trainer.callback_metrics['val_accuracy']:.3f}, weights of norm {norm:.4f}")
