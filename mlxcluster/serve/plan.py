"""Which rank holds which layers. Every rank works that out alike, from what all have offered."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.errors import InputError
from mlxcluster.lm.sizes import Sizes

GB = 1e9
# The rest of the free memory is for activations, and for the machine's other programs.
USABLE = 0.9


class Offer(NamedTuple):
    """What a rank tells the others about itself."""

    name: str
    backend: str
    device: str
    machine: str
    free_bytes: int  # On its device before it loaded anything, which other ranks may share.
    allowed_bytes: float | None  # --memory


@dataclass(frozen=True)
class Share:
    blocks: range
    ends: bool  # The embedding and the head, which a replica's first rank holds.
    weight_bytes: int

    @property
    def is_empty(self) -> bool:
        return not (self.blocks or self.ends)


@dataclass(frozen=True)
class Plan:
    offers: Sequence[Offer]
    shares: list[Share]
    replicas: list[list[int]]  # The ranks of each, in the order of their layers.

    def ring_of(self, rank: int) -> list[int]:
        return next((ranks for ranks in self.replicas if rank in ranks), [])

    def neighbours(self, rank: int) -> set[int]:
        """The ranks that compute on the same device as this one, itself included."""
        places = [(offer.machine, offer.device) for offer in self.offers]
        return {r for ranks in self.replicas for r in ranks if places[r] == places[rank]}

    def layers(self, rank: int) -> str:
        if len(blocks := self.shares[rank].blocks) > 1:
            return f"layers {blocks[0]}-{blocks[-1]}"
        return f"layer {blocks[0]}" if blocks else ""

    def holdings(self, rank: int) -> str:
        parts = ["embedding and head" * self.shares[rank].ends, self.layers(rank)]
        return ", ".join(filter(None, parts)) or "nothing"


def make_plan(offers: Sequence[Offer], sizes: Sizes, parallel: str, cache_tokens: int) -> Plan:
    sharers = Counter((offer.machine, offer.device) for offer in offers)
    budgets = [
        offer.allowed_bytes or USABLE * offer.free_bytes / sharers[offer.machine, offer.device]
        for offer in offers
    ]
    costs = [
        w + t * cache_tokens for w, t in zip(sizes.block_bytes, sizes.token_bytes, strict=True)
    ]
    ranks = range(len(offers))
    if parallel == "dp":
        held = [(range(len(costs)), True)] * len(offers)
    else:
        edges = [0, *itertools.accumulate(_deal(budgets, sizes.ends_bytes, costs))]
        held = [(range(edges[rank], edges[rank + 1]), rank == 0) for rank in ranks]

    shares = []
    for offer, budget, (blocks, ends) in zip(offers, budgets, held, strict=True):
        if (needed := ends * sizes.ends_bytes + sum(costs[i] for i in blocks)) > budget:
            way_out = "pass --parallel mp" if parallel == "dp" else "add a node"
            raise InputError(
                f"The model does not fit: {offer.name} would need {needed / GB:.3g} GB for its "
                f"layers and their KV cache, and has {budget / GB:.3g} GB. Lower --cache-tokens "
                f"and --context, pass --dtype bf16, {way_out}, or allow more with --memory."
            )
        weights = ends * sizes.ends_bytes + sum(sizes.block_bytes[i] for i in blocks)
        shares.append(Share(blocks, ends, weights))
    busy = [rank for rank in ranks if not shares[rank].is_empty]
    return Plan(offers, shares, [[rank] for rank in busy] if parallel == "dp" else [busy])


def _deal(budgets: Sequence[float], ends_bytes: int, costs: Sequence[int]) -> list[int]:
    """How many blocks each rank takes. Each goes to the rank that is then the least full."""
    counts, mean = [0] * len(budgets), sum(costs) / len(costs)

    def fullness(rank: int) -> float:
        return ((rank == 0) * ends_bytes + (counts[rank] + 1) * mean) / budgets[rank]

    for _ in costs:
        counts[min(range(len(budgets)), key=fullness)] += 1
    return counts
