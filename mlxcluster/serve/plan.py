"""Which rank holds which layers. Every rank computes the same plan from all ranks' offers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster import units
from mlxcluster.algorithms.partition import partition
from mlxcluster.arrays.capacity import pool_of
from mlxcluster.errors import InputError
from mlxcluster.lm.footprint import ServingFootprint
from mlxcluster.lm.holding import Holding
from mlxcluster.lm.sizes import Sizes

# The rest of the free memory is for activations, and for the machine's other programs.
USABLE = 0.9


class Offer(NamedTuple):
    """What a rank tells the others about itself."""

    name: str
    backend: str
    device: str
    machine: str
    free_bytes: int  # On its device, which ranks may share, before it loaded anything.
    allowed_bytes: float | None  # --memory


@dataclass(frozen=True)
class Plan:
    offers: Sequence[Offer]
    sizes: Sizes
    shares: list[Holding]
    replicas: list[list[int]]  # The ranks of each, in the order of their layers.
    cache_tokens: int

    def ring_of(self, rank: int) -> list[int]:
        return next((ranks for ranks in self.replicas if rank in ranks), [])

    def neighbours(self, rank: int) -> set[int]:
        """The ranks that compute on the same device as this one, itself included."""
        places = [(offer.machine, offer.device) for offer in self.offers]
        return {r for ranks in self.replicas for r in ranks if places[r] == places[rank]}

    def weight_bytes(self, rank: int) -> int:
        return self.shares[rank].weight_bytes(self.sizes)


def roomiest_plan(
    offers: Sequence[Offer],
    sizes: Sizes,
    parallel: str,
    cache_tokens: tuple[int, int],
    max_batch: int,
) -> Plan:
    """With the largest KV cache in that range which takes at most half of the spare memory."""
    least, tokens = cache_tokens
    while tokens > least:
        with contextlib.suppress(InputError):
            make_plan(offers, sizes, parallel, 2 * tokens, max_batch)
            break
        tokens = max(least, tokens * 3 // 4 // 1024 * 1024)
    return make_plan(offers, sizes, parallel, tokens, max_batch)


def make_plan(
    offers: Sequence[Offer], sizes: Sizes, parallel: str, cache_tokens: int, max_batch: int
) -> Plan:
    pools = [pool_of(offer.machine, offer.device) for offer in offers]
    budgets = [
        offer.allowed_bytes or USABLE * offer.free_bytes / pools.count(pool)
        for offer, pool in zip(offers, pools, strict=True)
    ]
    footprints = [
        ServingFootprint(sizes, cache_tokens, max_batch, on_gpu=offer.device != "cpu")
        for offer in offers
    ]
    ranks, units_count = range(len(offers)), len(sizes.units)

    def has_ends(rank: int) -> bool:
        return rank == 0 or parallel == "dp"

    def needed(rank: int, part: range) -> int:
        return footprints[rank].of(part, ends=has_ends(rank))

    def fullness(rank: int, part: range) -> float:
        return needed(rank, part) / budgets[rank]

    if parallel == "dp":
        parts = [range(units_count)] * len(offers)
    else:
        parts = partition(len(offers), units_count, fullness, least=0) or []

    shares = []
    for rank, part in zip(ranks, parts, strict=True):
        if fullness(rank, part) > 1:
            way_out = "pass --parallel mp" if parallel == "dp" else "add a node"
            raise InputError(
                f"The model does not fit: {offers[rank].name} would need "
                f"{units.size(needed(rank, part))} for its layers and their KV cache, and has "
                f"{units.size(budgets[rank])}. Lower --cache-tokens and --context, pass --dtype "
                f"bf16, {way_out}, or allow more with --memory."
            )
        shares.append(Holding.of_units(sizes, part, ends=has_ends(rank)))
    busy = [rank for rank in ranks if not shares[rank].is_empty]
    replicas = [[rank] for rank in busy] if parallel == "dp" else [busy]
    return Plan(offers, sizes, shares, replicas, cache_tokens)
