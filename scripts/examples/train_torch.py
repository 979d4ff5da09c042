"""A torch training loop on a fleet, in the style of DistributedDataParallel.

python scripts/examples/train_torch.py          # starts its own two ranks
torchrun --nproc-per-node 3 scripts/examples/train_torch.py
"""

import torch
from task import BATCH_SIZE, EPOCHS, IMAGES, LABELS, LR
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlxcluster
import torch_compat as dist

DATA = TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(LABELS))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, kernel_size=3)
        self.head = nn.Linear(4 * 6 * 6, 4)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.conv(images).relu().flatten(1))


def loss_of(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    device = next(model.parameters()).device
    return nn.functional.cross_entropy(model(images.to(device)), labels.to(device))


def main() -> None:
    group = dist.init_process_group()
    model = dist.DistributedWrapper(Net(), group.device)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    sampler = dist.DistributedSampler(DATA)
    loader = DataLoader(DATA, BATCH_SIZE // dist.get_world_size(), sampler=sampler)
    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss_of(model, images, labels).backward()  # Averages the gradients as it goes.
            optimizer.step()
        with torch.no_grad():
            mlxcluster.report(epoch=epoch, loss=loss_of(model, *DATA.tensors))
    dist.destroy_process_group()


if __name__ == "__main__":
    dist.launch(main, num_nodes=1, num_gpus=2)
