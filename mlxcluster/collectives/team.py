"""A subset of a mesh's ranks, numbered from 0, which opens collectives and follows schedules.

Every collective opens with an exchange of headers, which hold a hash of the call. That turns a
mismatch into an error instead of a hang or a wrong sum. Small arrays are inlined in the same
message, so for them the check costs nothing.
"""

import functools
import hashlib
import json
import socket
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.collectives.leaves import raw
from mlxcluster.collectives.schedules import Round
from mlxcluster.errors import Mismatch
from mlxcluster.transport.link import READ, WRITE, Bytes, Link, Steps, Take
from mlxcluster.transport.mesh import Mesh, Transfer

_OPENING = struct.Struct("!16sd")  # The call's hash, and the rank's weight.


class Call(NamedTuple):
    """What must be the same on every rank."""

    name: str
    options: tuple[tuple[str, Hashable], ...] = ()
    arrays: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()

    def facts(self) -> dict[str, Any]:
        arrays = {
            f"the array {path}".strip(): f"{dtype}[{', '.join(map(str, shape))}]"
            for path, dtype, shape in self.arrays
        }
        return {"the collective": self.name, **dict(self.options), **arrays}


class Declined(Exception):
    """The other ranks did not make the optional call that this rank offered."""


@dataclass
class Mode:
    """How this process's collectives run just now. All its teams share one."""

    moment: str = ""  # For errors: " at step 12".
    in_background: bool = False
    offering: bool = False


class Team:
    def __init__(
        self,
        mesh: Mesh | None = None,
        members: Sequence[int] = (0,),
        ring: Sequence[int] = (0,),
        *,
        even_links: bool = True,
        speeds: Sequence[Sequence[float]] = ((0.0,),),
        context: str = "",
        mode: Mode | None = None,
    ) -> None:
        """`members`, `ring` and `speeds` go by the mesh's ranks. `context` tells teams apart."""
        self.speeds = speeds
        self.mesh, self.members, self.even_links = mesh, list(members), even_links
        self.rank = self.members.index(mesh.me.rank) if mesh else 0
        self.size = len(members)
        self.ring = tuple(self.members.index(rank) for rank in ring if rank in members)
        self.context, self.mode = context, mode or Mode()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self._peers = {rank: mesh.peers[members[rank]] for rank in self.others} if mesh else {}
        self._call = ""

    def part(self, ranks: Sequence[int], label: str) -> "Team":
        members, ring = ([self.members[rank] for rank in some] for some in (ranks, self.ring))
        context = f"{self.context}/{label}"
        return Team(
            self.mesh,
            members,
            ring,
            even_links=self.even_links,
            speeds=self.speeds,
            context=context,
            mode=self.mode,
        )

    def name(self, rank: int) -> str:
        """By its rank in the whole job, as its output is labelled."""
        return str(self._peers.get(rank) or f"rank {self.members[rank]} ({socket.gethostname()})")

    @property
    def during(self) -> str:
        return self._call + self.mode.moment

    def open(
        self, call: Call, inline: Sequence[Bytes] = (), weight: float = 1.0
    ) -> tuple[list[memoryview], list[float]]:
        """Every rank's `inline` bytes and weight, once all are known to make the same call."""
        self._call, digest = call.name, _digest(self.context, call)
        opening = b"".join([_OPENING.pack(digest, weight), *inline])
        while True:
            openings = self.share(opening)
            payloads, weights = [], []
            for theirs in openings:
                their_digest, their_weight = _OPENING.unpack_from(theirs)
                if their_digest != digest:
                    break
                payloads.append(theirs[_OPENING.size :])
                weights.append(their_weight)
            else:
                return payloads, weights
            self._explain(call)

    def share(self, payload: Bytes) -> list[memoryview]:
        """Every rank's payload, by rank."""
        peers, spin = self._peers.values(), not self.mode.in_background
        payloads = self.mesh.swap(peers, payload, self.during, spin=spin) if self.mesh else []
        payloads.insert(self.rank, memoryview(payload))
        return payloads

    def copy(self, rounds: Sequence[Round], buffer: Host) -> None:
        """Follow rounds in which what arrives replaces a part of the buffer."""
        for send_to, send, receive_from, receive, *_ in rounds:
            steps: list[tuple[int, int, Steps[None]]] = []
            if send_to is not None:
                steps.append((send_to, WRITE, self.link(send_to).write(raw(buffer[send]))))
            if receive_from is not None:
                reading = self.link(receive_from).read_into(raw(buffer[receive]))
                steps.append((receive_from, READ, reading))
            self.exchange(steps)

    def combine(self, rounds: Sequence[Round], source: Host, total: Host, op: np.ufunc) -> None:
        """Follow a reduce-scatter's rounds, combining each chunk as it arrives."""
        for send_to, send, receive_from, receive, inputs_travel, first in rounds:
            assert send_to is not None and receive_from is not None
            travelling = source if inputs_travel else total
            mine = (source if first else total)[receive]
            take = _combiner(op, mine, travelling.dtype, out := total[receive])
            is_free = out.dtype == travelling.dtype and not np.may_share_memory(mine, out)
            writing = self.link(send_to).write(raw(travelling[send]))
            reading = self.link(receive_from).read_chunks(
                travelling[receive].nbytes, take, raw(out) if is_free else None
            )
            self.exchange([(send_to, WRITE, writing), (receive_from, READ, reading)])

    def link(self, rank: int) -> Link:
        return self._peers[rank].data

    def exchange(self, work: Sequence[tuple[int, int, Steps[Any]]]) -> list[Any]:
        if not self.mesh:
            return []
        transfers = [
            Transfer(peer := self._peers[r], peer.data, event, steps) for r, event, steps in work
        ]
        return self.mesh.exchange(transfers, self.during, spin=not self.mode.in_background)

    def _explain(self, call: Call) -> None:
        """Raise a `Mismatch` that shows the difference. An optional call is dropped instead."""
        facts = call.facts() | {"the group": self.context or "the whole job"}
        told = [json.loads(bytes(x)) for x in self.share(_json([self.mode.offering, facts]))]
        offers = {facts["the collective"] for offering, facts in told if offering}
        firm = {facts["the collective"] for offering, facts in told if not offering}
        if offers and firm and not offers & firm:
            if self.mode.offering:
                raise Declined
            return
        self.require_same([facts for _, facts in told])

    def require_same(self, facts_by_rank: Sequence[Mapping[str, Any]]) -> None:
        first, *others = facts_by_rank
        for rank, theirs in enumerate(others, 1):
            for key in {**first, **theirs}:
                if first.get(key) != theirs.get(key):
                    raise Mismatch(
                        f"Ranks differ in {key}{self.mode.moment}: "
                        f"{self.name(0)} has {first.get(key, 'none')}, "
                        f"and {self.name(rank)} has {theirs.get(key, 'none')}."
                    )


def _combiner(op: np.ufunc, mine: Host, arriving: np.dtype[Any], out: Host) -> Take:
    def take(offset: int, chunk: memoryview) -> None:
        theirs = np.frombuffer(chunk, arriving)
        part = slice(start := offset // arriving.itemsize, start + theirs.size)
        op(mine[part], theirs, out=out[part], dtype=out.dtype)

    return take


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()


@functools.lru_cache(maxsize=256)
def _digest(context: str, call: Call) -> bytes:
    return hashlib.sha256(_json([context, call.facts()])).digest()[:16]
