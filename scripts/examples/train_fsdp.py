"""A torch loop in which each rank holds a slice of the weights, gradients and optimizer.

mlxcluster run scripts/examples/train_fsdp.py --local torch,torch
"""

import torch
from task import BATCH_SIZE, EPOCHS, LR
from torch.utils.data import DataLoader
from train_torch import DATA, Net, loss_of

import mlxcluster
import torch_compat as dist
from torch_compat import FSDPConfig, FullyShardedDataParallel, MixedPrecision, ShardingStrategy

group = dist.init_process_group()
config = FSDPConfig(
    sharding=ShardingStrategy.FULL_SHARD,
    mixed_precision=MixedPrecision(param="bf16", reduce="fp32"),
    units=(torch.nn.Conv2d, torch.nn.Linear),
)
model = FullyShardedDataParallel(Net(), config, group.device)
optimizer = torch.optim.SGD(model.parameters(), LR)  # After wrapping, so that it gets the slices.
sampler = dist.DistributedSampler(DATA)
loader = DataLoader(DATA, BATCH_SIZE // group.size, sampler=sampler)
for epoch in range(1, EPOCHS + 1):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        loss_of(model, images, labels).backward()
        model.clip_grad_norm_(5.0)
        optimizer.step()
    with torch.no_grad():
        mlxcluster.report(epoch=epoch, loss=loss_of(model, *DATA.tensors))
