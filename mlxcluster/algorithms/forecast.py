"""What each rank will hold and send, worked out before any weights are loaded.

Memory counts arrays only, at the height of a step, when the old state stands beside the new. It
leaves out the framework itself, and is only as good as the segments' `Cost`s.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.algorithms.compression import codec_for
from mlxcluster.algorithms.nodes import Node
from mlxcluster.algorithms.passes import Chain, names_in
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.errors import InputError
from mlxcluster.models.partition import partition
from mlxcluster.models.segments import Mixture, Model


class Need(NamedTuple):
    holds: str
    memory_bytes: float
    sent_bytes: float  # In a step.


@dataclass(frozen=True)
class _Job:
    model: Model
    settings: ParallelSettings
    examples: int
    dtype: str
    ranks: int

    @property
    def width(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def state_bytes(self) -> int:
        """For a weight that a rank updates: itself and its moments, old and new."""
        moments = 2 if self.settings.optimizer == "adamw" else bool(self.settings.momentum)
        return 2 * 4 * (1 + moments)

    def size(self, names: Iterable[str], role: str = "trainable") -> int:
        tensors = self.model.tensors
        return sum(tensors[name].size for name in names if tensors[name].role == role)

    def fixed_bytes(self, names: Sequence[str]) -> float:
        """Frozen weights, and the trainable ones again if they compute in another dtype."""
        return self.width * (self.size(names, "frozen") + (self.width < 4) * self.size(names))

    def micro_batch(self, sharers: int) -> int:
        return math.ceil(self.examples / sharers / self.settings.micro_batches(self.ranks))

    def activations(self, chain: Chain, sharers: int) -> float:
        return self.width * self.micro_batch(sharers) * sum(s.cost.activations for s in chain)

    def blockwise(self) -> float:
        """Activations when only each block's input is kept."""
        chain = self.model.segments
        inputs = self.width * self.micro_batch(self.ranks) * sum(s.cost.output for s in chain)
        return inputs + max(self.activations([segment], self.ranks) for segment in chain)


def forecast(
    model: Model, settings: ParallelSettings, examples: int, dtype: str, nodes: Sequence[Node]
) -> list[Need]:
    job = _Job(model, settings, examples, dtype, len(nodes))
    if settings.parallel in ("mp", "pipeline"):
        chains = stages(model, settings, examples, dtype, nodes)
        return [_stage(job, rank, chain, chains) for rank, chain in enumerate(chains)]
    if settings.parallel == "ep":
        return [_experts(job, rank) for rank in range(job.ranks)]
    if settings.parallel == "fsdp" and settings.fsdp_stage:
        return [_sharded(job, settings.fsdp_stage)] * job.ranks
    return [_whole(job, rank) for rank in range(job.ranks)]


def stages(
    model: Model, settings: ParallelSettings, examples: int, dtype: str, nodes: Sequence[Node]
) -> list[Chain]:
    """The layers of each rank: the quickest cut that fits, or else the one that comes nearest."""
    job, chain = _Job(model, settings, examples, dtype, len(nodes)), model.segments
    if len(chain) < len(nodes):
        raise InputError(
            f"{settings.parallel} gives each rank at least one layer, and the model has "
            f"{len(chain)} for {len(nodes)} ranks. Use fewer ranks, or --parallel fsdp. "
            "A module of your own is split only if it is a Sequential."
        )

    def fullness(rank: int, part: range) -> float:
        return (
            _stage(job, rank, chain[part.start : part.stop]).memory_bytes / nodes[rank].memory_bytes
        )

    def seconds(rank: int, part: range) -> float:
        # All but the last run their forward pass twice.
        work = sum(chain[i].cost.flops for i in part) * (3 if rank == len(nodes) - 1 else 4)
        return work / nodes[rank].flops if fullness(rank, part) <= 1 else math.inf

    parts = partition(len(nodes), len(chain), seconds) or partition(
        len(nodes), len(chain), fullness
    )
    return [chain[part.start : part.stop] for part in parts or ()]


def rank_of_expert(expert: int, experts: int, ranks: int) -> int:
    return expert * ranks // experts


def expert_homes(model: Model, ranks: int) -> dict[str, int]:
    """The rank of each tensor that belongs to an expert."""
    mixtures = [segment for segment in model.segments if isinstance(segment, Mixture)]
    if not mixtures:
        raise InputError(
            "ep spreads a model's experts, and this one has none. "
            "Pass --model moe-tiny, or another --parallel."
        )
    homes: dict[str, int] = {}
    shared = {
        n for s in model.segments for n in (s.router if isinstance(s, Mixture) else s.tensors)
    }
    for layer in mixtures:
        for e, expert in enumerate(layer.experts):
            rank = rank_of_expert(e, len(layer.experts), ranks)
            for name in expert.tensors:
                is_tied = name in shared or homes.setdefault(name, rank) != rank
                if is_tied or model.tensors[name].role == "buffer":
                    raise InputError(
                        f"ep needs experts with no tied tensors or buffers, unlike {name}. "
                        "Pass another --parallel."
                    )
    return homes


def _whole(job: _Job, rank: int) -> Need:
    settings, n, names = job.settings, job.ranks, list(job.model.tensors)
    weights, sharers = job.size(names), 1 if settings.parallel == "edp" else n
    all_reduce = 8 * weights * (n - 1) / n
    memory = job.fixed_bytes(names) + job.activations(job.model.segments, sharers) + 4 * weights
    if settings.parallel == "diloco":
        codec = codec_for(settings.compress, settings.topk_fraction)
        sent = weights * codec.bytes_per_value() * (n - 1) if codec else all_reduce
        memory += (1.5 * job.state_bytes + 12 + 4 * bool(codec)) * weights
        return Need("the whole model", memory, sent / settings.local_steps)
    if settings.parallel in ("syncps", "edp"):
        turns = n if settings.parallel == "edp" else 1
        if rank:
            return Need("the weights", memory + 2 * job.width * weights, 4 * weights / turns)
        copies_sent = (n - 1) / n if settings.parallel == "edp" else (n - 1).bit_length()
        memory += (job.state_bytes + 4 * (n - 1)) * weights
        return Need("the weights and the optimizer", memory, job.width * weights * copies_sent)
    memory += (job.state_bytes + 4 * (n > 1) + 8 * (settings.staleness_bound or 0)) * weights
    return Need("the whole model", memory, all_reduce)


def _sharded(job: _Job, stage: int) -> Need:
    n, names, chain = job.ranks, list(job.model.tensors), job.model.segments
    weights, frozen, others = job.size(names), job.size(names, "frozen"), (n - 1) / n
    block = max(job.size(s.tensors) + job.size(s.tensors, "frozen") for s in chain)
    memory = (job.state_bytes + 4) * weights / n
    trips = job.settings.micro_batches(n) if stage > 1 else 1
    # A tied tensor travels once for each block that uses it.
    uses = [name for segment in chain for name in segment.tensors] if stage > 1 else names
    sent = 4 * job.size(uses) * trips
    if stage == 3:
        memory += job.width * (frozen / n + 2 * block) + 4 * block + job.blockwise()
        gathered = uses + [name for segment in chain[:-1] for name in segment.tensors]
        sent += job.width * trips * (job.size(gathered) + job.size(gathered, "frozen"))
        return Need(f"1/{n} of everything", memory, sent * others)
    memory += job.width * (2 * weights + frozen)
    sent += job.width * weights
    if stage == 2:
        memory += 4 * block + job.blockwise()
        return Need(f"the weights, and 1/{n} of the rest", memory, sent * others)
    memory += (4 + 8 * (job.settings.staleness_bound or 0)) * weights + job.activations(chain, n)
    return Need(f"1/{n} of the optimizer", memory, sent * others)


def _stage(job: _Job, rank: int, chain: Chain, chains: Sequence[Chain] = ()) -> Need:
    names = names_in(chain)
    memory = (job.state_bytes + 8) * job.size(names) + job.fixed_bytes(names)
    memory += job.activations(chain, 1)
    sent = job.width * job.examples * chain[-1].cost.output * (rank < job.ranks - 1)
    if chains:
        earlier, later = (
            {name for other in some for name in names_in(other)}
            for some in (chains[:rank], chains[rank + 1 :])
        )
        sent += job.width * job.examples * chains[rank - 1][-1].cost.output * (rank > 0)
        sent += 4 * job.size(earlier.intersection(names))
        sent += job.width * job.size(later.intersection(names) - earlier)
    holds = chain[0].name + f" to {chain[-1].name}" * (len(chain) > 1)
    return Need(holds, memory, sent)


def _experts(job: _Job, rank: int) -> Need:
    n, homes = job.ranks, expert_homes(job.model, job.ranks)
    names = [name for name in job.model.tensors if homes.get(name, rank) == rank]
    mixtures = [s for s in job.model.segments if isinstance(s, Mixture)]
    memory = (job.state_bytes + 8) * job.size(names) + job.fixed_bytes(names) + job.blockwise()
    routed = job.examples / n * sum(layer.top_k * layer.cost.output for layer in mixtures)
    sent = 8 * job.size(set(names) - set(homes)) + 4 * job.width * routed
    count = len(mixtures[0].experts)
    mine = sum(rank_of_expert(e, count, n) == rank for e in range(count))
    return Need(f"{mine} of {count} experts a layer", memory, sent * (n - 1) / n)
