"""One file for any fleet. All three print the same numbers, up to rounding.

python scripts/examples/jobs/trainer_torch.py                         # in this process
python scripts/examples/jobs/trainer_torch.py --devices 2             # on two processes
python scripts/examples/jobs/trainer_torch.py --devices 2 --nodes 2   # on two workers of a queue
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from torch_compat import Module, Trainer


class Classifier(Module):
    def __init__(self, width: int = 32, lr: float = 0.2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points), labels)

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        points, labels = batch
        logits = self.layers(points)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--nodes", type=int, default=1)
flags = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(500, 2)
train, val = random_split(TensorDataset(points, (points.prod(1) > 0).long()), [402, 98])

model = Classifier()
trainer = Trainer(max_epochs=4, devices=flags.devices, num_nodes=flags.nodes)
trainer.fit(model, DataLoader(train, 50, shuffle=True), DataLoader(val, 50))

norm = nn.utils.parameters_to_vector(model.parameters()).norm()
print(f"Accuracy {trainer.callback_metrics['val_accuracy']:.3f}, weights of norm {norm:.4f}")
print(f"Saved {trainer.checkpoint_path}")
