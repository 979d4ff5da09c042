"""An estimate of each rank's memory and traffic, made before any weights are loaded.

Memory counts arrays only, at a step's peak, when both the old and the new state exist. It leaves
out the framework itself, and is only as good as the segments' `Cost`s.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.algorithms.compression import codec_for
from mlxcluster.algorithms.nodes import Node
from mlxcluster.algorithms.partition import partition
from mlxcluster.algorithms.segment_runner import Chain, names_in
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.errors import InputError
from mlxcluster.models.segments import Mixture, SegmentedModel


class Need(NamedTuple):
    holds: str
    memory_bytes: float
    sent_bytes: float  # In a step.


@dataclass(frozen=True)
class _Terms:
    """The terms that the algorithms' estimates share."""

    model: SegmentedModel
    settings: ParallelSettings
    examples: int
    dtype: str
    ranks: int

    @property
    def width(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.settings)

    def size(self, names: Iterable[str], role: str = "trainable") -> int:
        tensors = self.model.tensors
        return sum(tensors[name].size for name in names if tensors[name].role == role)

    def fixed_bytes(self, names: Sequence[str]) -> float:
        """Frozen weights, and the trainable ones again if they compute in another dtype."""
        return self.width * (self.size(names, "frozen") + (self.width < 4) * self.size(names))

    def owned_bytes(self, names: Sequence[str]) -> float:
        trainable = bytes_per_trainable(self.settings, self.dtype) * self.size(names)
        return trainable + self.width * self.size(names, "frozen")

    def micro_batch(self, sharers: int) -> int:
        return math.ceil(self.examples / sharers / self.settings.micro_batches(self.ranks))

    def activations(self, chain: Chain, sharers: int) -> float:
        return self.width * self.micro_batch(sharers) * sum(s.cost.activations for s in chain)

    def blockwise(self) -> float:
        """Activation bytes under recomputation, when only each block's input is kept."""
        chain = self.model.segments
        inputs = self.width * self.micro_batch(self.ranks) * sum(s.cost.output for s in chain)
        return inputs + max(self.activations([segment], self.ranks) for segment in chain)


def bytes_per_trainable(settings: ParallelSettings, dtype: str) -> int:
    """Per unsharded weight: its state, a gradient, their running sum and any 16-bit copy."""
    return state_bytes(settings) + 8 + 2 * (dtype != "float32")


def state_bytes(settings: ParallelSettings) -> int:
    """Per weight: itself and its moments, both before and after an update."""
    moments = 2 if settings.optimizer == "adamw" else bool(settings.momentum)
    return 2 * 4 * (1 + moments)


def forecast(
    model: SegmentedModel,
    settings: ParallelSettings,
    examples: int,
    dtype: str,
    nodes: Sequence[Node],
) -> list[Need]:
    terms = _Terms(model, settings, examples, dtype, len(nodes))
    if settings.parallel in ("mp", "pipeline"):
        chains = stages(model, settings, examples, dtype, nodes)
        return [_stage(terms, rank, chain, chains) for rank, chain in enumerate(chains)]
    if settings.parallel == "ep":
        return [_experts(terms, rank) for rank in range(terms.ranks)]
    if settings.parallel == "fsdp" and settings.fsdp_stage:
        return [_sharded(terms, settings.fsdp_stage)] * terms.ranks
    return [_whole(terms, rank) for rank in range(terms.ranks)]


def stages(
    model: SegmentedModel,
    settings: ParallelSettings,
    examples: int,
    dtype: str,
    nodes: Sequence[Node],
) -> list[Chain]:
    """Each rank's layers: the fastest partition that fits, or else the one that overflows least."""
    terms, chain = _Terms(model, settings, examples, dtype, len(nodes)), model.segments
    if len(chain) < len(nodes):
        raise InputError(
            f"{settings.parallel} gives each rank at least one layer, and the model has "
            f"{len(chain)} for {len(nodes)} ranks. Use fewer ranks, or --parallel fsdp. "
            "A module of your own is split only if it is a Sequential."
        )

    def fullness(rank: int, part: range) -> float:
        need = _stage(terms, rank, chain[part.start : part.stop])
        return need.memory_bytes / max(nodes[rank].room_bytes, 1)

    def seconds(rank: int, part: range) -> float:
        # Every stage but the last recomputes its forward pass.
        work = sum(chain[i].cost.flops for i in part) * (3 if rank == len(nodes) - 1 else 4)
        return work / nodes[rank].flops if fullness(rank, part) <= 1 else math.inf

    parts = partition(len(nodes), len(chain), seconds) or partition(
        len(nodes), len(chain), fullness
    )
    return [chain[part.start : part.stop] for part in parts or ()]


def rank_of_expert(expert: int, experts: int, ranks: int) -> int:
    return expert * ranks // experts


def expert_ranks(model: SegmentedModel, ranks: int) -> dict[str, int]:
    """The rank of each tensor that belongs to an expert."""
    mixtures = [segment for segment in model.segments if isinstance(segment, Mixture)]
    if not mixtures:
        raise InputError(
            "ep spreads a model's experts, and this one has none. "
            "Pass --model moe-tiny, or another --parallel."
        )
    owners: dict[str, int] = {}
    shared = {
        n for s in model.segments for n in (s.router if isinstance(s, Mixture) else s.tensors)
    }
    for layer in mixtures:
        for e, expert in enumerate(layer.experts):
            rank = rank_of_expert(e, len(layer.experts), ranks)
            for name in expert.tensors:
                is_tied = name in shared or owners.setdefault(name, rank) != rank
                if is_tied or model.tensors[name].role == "buffer":
                    raise InputError(
                        f"ep needs experts with no tied tensors or buffers, unlike {name}. "
                        "Pass another --parallel."
                    )
    return owners


def _whole(terms: _Terms, rank: int) -> Need:
    settings, n, names = terms.settings, terms.ranks, list(terms.model.tensors)
    weights, sharers = terms.size(names), 1 if settings.parallel == "edp" else n
    all_reduce = 8 * weights * (n - 1) / n
    memory = (
        terms.fixed_bytes(names) + terms.activations(terms.model.segments, sharers) + 4 * weights
    )
    if settings.parallel == "diloco":
        codec = codec_for(settings.compress, settings.topk_fraction)
        sent = weights * codec.bytes_per_value() * (n - 1) if codec else all_reduce
        memory += (1.5 * terms.state_bytes + 12 + 4 * bool(codec)) * weights
        return Need("the whole model", memory, sent / settings.local_steps)
    if settings.parallel in ("syncps", "edp"):
        turns = n if settings.parallel == "edp" else 1
        if rank:
            return Need("the weights", memory + 2 * terms.width * weights, 4 * weights / turns)
        copies_sent = (n - 1) / n if settings.parallel == "edp" else (n - 1).bit_length()
        memory += (terms.state_bytes + 4 * (n - 1)) * weights
        return Need("the weights and the optimizer", memory, terms.width * weights * copies_sent)
    memory += (terms.state_bytes + 4 * (n > 1) + 8 * (settings.staleness_bound or 0)) * weights
    return Need("the whole model", memory, all_reduce)


def _sharded(terms: _Terms, stage: int) -> Need:
    n, names, chain = terms.ranks, list(terms.model.tensors), terms.model.segments
    weights, frozen, others = terms.size(names), terms.size(names, "frozen"), (n - 1) / n
    block = max(terms.size(s.tensors) + terms.size(s.tensors, "frozen") for s in chain)
    memory = (terms.state_bytes + 4) * weights / n
    trips = terms.settings.micro_batches(n) if stage > 1 else 1
    # A tied tensor is sent once for each block that uses it.
    uses = [name for segment in chain for name in segment.tensors] if stage > 1 else names
    sent = 4 * terms.size(uses) * trips
    if stage == 3:
        memory += terms.width * (frozen / n + 2 * block) + 4 * block + terms.blockwise()
        gathered = uses + [name for segment in chain[:-1] for name in segment.tensors]
        sent += terms.width * trips * (terms.size(gathered) + terms.size(gathered, "frozen"))
        return Need(f"1/{n} of everything", memory, sent * others)
    memory += terms.width * (2 * weights + frozen)
    sent += terms.width * weights
    if stage == 2:
        memory += 4 * block + terms.blockwise()
        return Need(f"the weights, and 1/{n} of the rest", memory, sent * others)
    memory += (4 + 8 * (terms.settings.staleness_bound or 0)) * weights + terms.activations(
        chain, n
    )
    return Need(f"1/{n} of the optimizer", memory, sent * others)


def _stage(terms: _Terms, rank: int, chain: Chain, chains: Sequence[Chain] = ()) -> Need:
    names = names_in(chain)
    memory = terms.owned_bytes(names)
    memory += terms.activations(chain, 1)
    sent = terms.width * terms.examples * chain[-1].cost.output * (rank < terms.ranks - 1)
    if chains:
        earlier, later = (
            {name for other in some for name in names_in(other)}
            for some in (chains[:rank], chains[rank + 1 :])
        )
        sent += terms.width * terms.examples * chains[rank - 1][-1].cost.output * (rank > 0)
        sent += 4 * terms.size(earlier.intersection(names))
        sent += terms.width * terms.size(later.intersection(names) - earlier)
    holds = chain[0].name + f" to {chain[-1].name}" * (len(chain) > 1)
    return Need(holds, memory, sent)


def _experts(terms: _Terms, rank: int) -> Need:
    n, owners = terms.ranks, expert_ranks(terms.model, terms.ranks)
    names = [name for name in terms.model.tensors if owners.get(name, rank) == rank]
    mixtures = [s for s in terms.model.segments if isinstance(s, Mixture)]
    memory = terms.owned_bytes(names) + terms.blockwise()
    routed = terms.examples / n * sum(layer.top_k * layer.cost.output for layer in mixtures)
    sent = 8 * terms.size(set(names) - set(owners)) + 4 * terms.width * routed
    count = len(mixtures[0].experts)
    mine = sum(rank_of_expert(e, count, n) == rank for e in range(count))
    return Need(f"{mine} of {count} experts a layer", memory, sent * (n - 1) / n)
