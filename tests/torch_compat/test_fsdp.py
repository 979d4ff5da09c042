"""The wrapper on ranks that are threads, against the plain model in one process."""

import copy
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from mlxcluster import ClusterError
from tests.support.ranks import on_ranks
from torch_compat import (
    FSDPConfig,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    fsdp,
)

TOKENS = torch.randint(9, (4, 6, 5), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.frozen, self.mlp = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = x + self.gain * self.attention(x, x, x)[0]
        return x + checkpoint(self.mlp, self.frozen(x).tanh(), use_reentrant=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(8))

    def forward(self, tokens):
        x = self.blocks[0](self.embedding(tokens) + self.offset.to(self.head.weight))
        return self.head(self.blocks[2](checkpoint(self.blocks[1], x, use_reentrant=False)))


@pytest.fixture
def on_fleet(monkeypatch):
    here = threading.local()
    monkeypatch.setattr(fsdp, "world", lambda: here.group)

    def run(size, work, **options):
        def main(group):
            here.group = group
            return work(group)

        return on_ranks(size, main, backends=["torch"] * size, **options)

    return run


def train(model, clip, rank=0, size=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    norms = []
    for batch in TOKENS:
        optimizer.zero_grad()
        for tokens in batch.chunk(size)[rank].chunk(2):
            logits = model(tokens).float()
            nn.functional.cross_entropy(logits.mT, tokens.roll(1, 1)).backward()
        norms.append(float(clip(3.0)))
        optimizer.step()
    return norms


def train_alone(model):
    return train(model, lambda most: nn.utils.clip_grad_norm_(model.parameters(), most))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("sharding", ShardingStrategy)
def test_it_trains_as_one_process_does(on_fleet, sharding, size):
    starts = [Net() for _ in range(size)]  # Each with other weights.
    alone = copy.deepcopy(starts[0])

    def work(group):
        model = FullyShardedDataParallel(starts[group.rank], FSDPConfig(sharding=sharding))
        norms = train(model, model.clip_grad_norm_, group.rank, size)
        return norms, model.state_dict(), sum(p.numel() for p in model.parameters())

    results, expected = on_fleet(size, work), train_alone(alone)
    assert max(expected) > 3
    for norms, weights, _ in results:
        assert norms == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(weights, dict(alone.state_dict()))
    copies = size if sharding is ShardingStrategy.NO_SHARD else 1
    assert sum(held for *_, held in results) == copies * sum(p.numel() for p in alone.parameters())


@pytest.mark.parametrize(("sharding", "most"), [("FULL_SHARD", 1), ("SHARD_GRAD_OS", 4)])
def test_under_full_shard_one_layer_is_whole_at_a_time(on_fleet, monkeypatch, sharding, most):
    gather, here = fsdp._Unit.gather, threading.local()

    def watched(unit):
        whole = gather(unit)
        here.made += [weakref.ref(x.untyped_storage()) for x in whole.values()]
        here.alive.append(sum(ref() is not None for ref in here.made))
        return whole

    def work(group):
        here.made, here.alive = [], []
        layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
        model = FullyShardedDataParallel(layers, FSDPConfig(ShardingStrategy[sharding]))
        model(torch.ones(2, 8, requires_grad=True)).sum().backward()
        return max(here.alive), [ref() for ref in here.made if ref() is not None]

    monkeypatch.setattr(fsdp._Unit, "gather", watched)
    assert on_fleet(2, work) == [(most, [])] * 2


def test_mixed_precision_computes_in_half_and_adds_up_in_float32(on_fleet):
    config = FSDPConfig(mixed_precision=MixedPrecision(param="bf16", reduce="fp32"))

    def work(group):
        layers = nn.Sequential(nn.BatchNorm1d(1, eps=1e-12).eval(), nn.Linear(1, 2, bias=False))
        model = FullyShardedDataParallel(layers, config)
        output = model(torch.tensor([[256.0 if group.rank else 1.0]]))
        output.sum().backward()
        return output.dtype, layers[1].weight.dtype, layers[1].weight.grad.tolist()

    # In bfloat16, 256 + 1 is 256.
    assert on_fleet(2, work) == [(torch.bfloat16, torch.float32, [128.5])] * 2


def test_what_is_saved_loads_at_another_size_and_into_the_plain_model(on_fleet, tmp_path):
    start, file = Net(), tmp_path / "net.safetensors"
    with torch.device("meta"):
        hollow = Net()
    expected, starts = copy.deepcopy(start.state_dict()), [start, hollow, Net()]
    on_fleet(3, lambda group: FullyShardedDataParallel(starts[group.rank]).save(file))
    (plain := Net()).load_state_dict(load_file(file))
    torch.testing.assert_close(plain.state_dict(), expected)

    def work(group):
        (model := FullyShardedDataParallel(Net())).load_state_dict(load_file(file))
        with pytest.raises(ClusterError, match=r"head.weight has shape \[8, 9\], not \[9, 8\]"):
            model.load_state_dict({"head.weight": torch.zeros(8, 9)})
        return model.state_dict()

    torch.testing.assert_close(on_fleet(2, work)[1], dict(expected))


def test_a_change_in_place_is_still_caught(on_fleet):
    def work(group):
        y = FullyShardedDataParallel(nn.Sequential(nn.Linear(1, 1), nn.Tanh()))(torch.ones(1))
        y.mul_(2).backward()

    assert "changed in place" in str(on_fleet(1, work, raises=True)[0])


def test_a_wrong_configuration_is_refused():
    with pytest.raises(ClusterError, match="takes fp32, bf16, fp16, not 'int8'"):
        MixedPrecision(param="int8")
    with pytest.raises(ClusterError, match="must be a ShardingStrategy"):
        FSDPConfig(sharding="FULL_SHARD")
