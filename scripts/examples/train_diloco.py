"""A torch loop of your own that meets the other ranks only every few steps, for slow links.

mlxcluster run scripts/examples/train_diloco.py --local torch,torch
"""

import torch
from task import BATCH_SIZE, EPOCHS, LR
from train_torch import DATA, Net, loss_of

import mlxcluster

group = mlxcluster.init()  # <-
model = Net().to(group.device)
optimizer = torch.optim.SGD(model.parameters(), LR)
diloco = mlxcluster.DiLoCo(group, model, local_steps=4, compress="int8")  # <-
sampler = mlxcluster.Sampler(group, len(DATA), batch_size=BATCH_SIZE)  # <-
for epoch in range(1, EPOCHS + 1):
    for batch in sampler:
        optimizer.zero_grad()
        loss_of(model, *DATA[batch]).backward()
        optimizer.step()
        diloco.step(weight=batch.weight)  # <-
    diloco.sync()  # <- So that all ranks report on one model.
    with torch.no_grad():
        mlxcluster.report(epoch=epoch, loss=loss_of(model, *DATA.tensors))
