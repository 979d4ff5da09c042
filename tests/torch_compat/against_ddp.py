"""A rank that trains one model with torch's DDP and with our wrapper, and compares them."""

import contextlib
import copy

import torch
import torch.distributed
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_compat as dist
from torch_compat import wrapper

wrapper.BUCKET_BYTES = 200  # So that this small model has several.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 8), nn.BatchNorm1d(8)
        self.frozen, self.rare, self.unused, self.middle = (nn.Linear(8, 8) for _ in range(4))
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens, rare):
        x = self.norm(self.frozen(self.embedding(tokens)))
        x = checkpoint(self.middle, self.rare(x) if rare else x, use_reentrant=False)
        return {"logits": self.head(x.tanh())}


def train(model, sync):
    """With SGD, since Adam hides a wrong scale. Weight decay shows a gradient of 0 for None."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    random = torch.Generator().manual_seed(rank)
    for step in range(4):
        optimizer.zero_grad()
        for last in (False, True):
            tokens = torch.randint(9, (6,), generator=random)
            with contextlib.nullcontext() if last or step % 2 else model.no_sync():
                logits = model(tokens, rare=rank == step and not last)["logits"]
                nn.functional.cross_entropy(logits, tokens.roll(1)).backward()
        sync(step)
        optimizer.step()
    return model.module


def gradients_are_sent_during_the_backward_pass():
    model, seen = dist.DistributedWrapper(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))), []
    x = torch.ones(2, 8, requires_grad=True)
    model.module[0].weight.register_hook(lambda _: seen.append(len(model._averager._sent)))
    model(x).sum().backward()
    assert seen == [2]


def a_rank_without_a_batch_takes_part():
    model = dist.DistributedWrapper(nn.Linear(1, 1, bias=False))
    model(torch.tensor([9.0])).backward()
    model.zero_grad()
    if rank:
        model(torch.tensor([3.0])).backward()
    else:
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(copy.deepcopy(model)(x) + model(x), x)  # Neither averages anything.
        model.sync_gradients()
    assert model.module.weight.grad.item() == 3 * (size - 1) / size


def sparse_gradients_stay_sparse_and_complex_buffers_travel():
    table = nn.Embedding(size, 1, sparse=True)
    table.register_buffer("phases", torch.tensor([1j * (rank + 1)]))
    dist.DistributedWrapper(table)(torch.tensor([rank])).backward(torch.full((1, 1), float(size)))
    assert table.weight.grad.is_sparse
    assert (table.weight.grad.to_dense().tolist(), table.phases.item()) == ([[1]] * size, 1j)


def synchronized_batch_norm_equals_one_process():
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh())
    x = torch.randn(size * (size + 1) // 2, 2, 5) + 4
    model = dist.DistributedWrapper(copy.deepcopy(alone), "cpu", sync_bn=True)
    (model(x.split(list(range(1, size + 1)))[rank]).square().sum() * size).backward()
    alone(x).square().sum().backward()
    torch.testing.assert_close(copy.deepcopy(model.module).state_dict(), alone.state_dict())
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


torch.distributed.init_process_group("gloo")
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)  # Ranks build the model with different weights.
start = Net()
ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(start), find_unused_parameters=True)
wrapped = dist.DistributedWrapper(copy.deepcopy(start), "cpu", False)
expected = train(ddp, lambda step: None)
found = train(wrapped, lambda step: step < 2 and wrapped.sync_gradients())
torch.testing.assert_close(dict(found.named_parameters()), dict(expected.named_parameters()))
assert not torch.allclose(found.middle.weight, start.middle.weight, atol=0.01)
if rank == 0:
    torch.testing.assert_close(found.state_dict(), expected.state_dict())

gradients_are_sent_during_the_backward_pass()
a_rank_without_a_batch_takes_part()
sparse_gradients_stay_sparse_and_complex_buffers_travel()
synchronized_batch_norm_equals_one_process()
mine = torch.tensor([rank + 1.0])
assert dist.all_reduce(mine, torch.distributed.ReduceOp.MAX) is mine
assert mine.item() == size
print(f"equal by {dist.init_process_group().transport}", flush=True)
dist.destroy_process_group()
torch.distributed.destroy_process_group()
