"""The quorum rule, as pure functions.

A side of a partition may continue if it has a strict majority of the last view, or exactly half
with the tie-breaker. At most one side can. A node that is known to have ended is not counted.

A new view is installed on its ranks one at a time, and a partition may fall in between. So a node
records a view as pending before it confirms it, and needs a majority of that view too until a later
one is committed (dynamic voting: Yeger Lotem, Keidar and Dolev, 1997).

A job with an anchor needs no vote: the side with the anchor continues, and no other.

A job that may fork also lets the other half continue (`holds_half`). Each view then lists its
missing nodes. From that list two sides find each other again, and tell an ancestor view from a
rival one.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

State: TypeAlias = Literal["working", "seeking", "left", "failed", "done"]


@dataclass(frozen=True)
class NodeInfo:
    """A node's id and addresses. A node is one process, and a restarted one has a new id."""

    node: str
    host: str
    port: int
    addresses: Sequence[str]
    # The tie-breaker is the oldest of the members with the highest precedence.
    precedence: int = 0
    is_anchor: bool = False


class Term(NamedTuple):
    """A node and the epoch of a view that it was in."""

    node: str
    epoch: int


@dataclass(frozen=True)
class Missing:
    """A former member that is not known to have ended, and the last epoch that it was in."""

    info: NodeInfo
    epoch: int


@dataclass(frozen=True)
class View:
    """The members of one epoch, by rank."""

    epoch: int
    members: Sequence[NodeInfo]
    missing: Sequence[Missing] = ()

    @property
    def nodes(self) -> list[str]:
        return [info.node for info in self.members]

    @property
    def order(self) -> tuple[int, list[str]]:
        """A total order, since rival views may have the same epoch."""
        return self.epoch, self.nodes

    def succeeds(self, term: Term, gone: Collection[str] = ()) -> bool:
        """False if that node may be working in a view that this one does not descend from."""
        was_here = any(x.info.node == term.node and x.epoch >= term.epoch for x in self.missing)
        return was_here or term.node in self.nodes or term.node in gone

    @property
    def anchor(self) -> NodeInfo | None:
        return next((info for info in self.members if info.is_anchor), None)

    def leader(self, gone: Collection[str] = ()) -> NodeInfo | None:
        counted = (info for info in self.members if info.node not in gone)
        return max(counted, key=lambda info: info.precedence, default=None)

    def is_carried_by(self, present: Collection[str], gone: Collection[str]) -> bool:
        counted, leader = [node for node in self.nodes if node not in gone], self.leader(gone)
        votes = 2 * sum(node in present for node in counted)
        return leader is not None and votes + (leader.node in present) > len(counted)

    @staticmethod
    def parse(raw: dict[str, Any]) -> "View":
        missing = [Missing(NodeInfo(**x["info"]), x["epoch"]) for x in raw["missing"]]
        return View(raw["epoch"], [NodeInfo(**info) for info in raw["members"]], missing)


@dataclass(frozen=True)
class Proposal:
    """A proposed view. Its first member listens on `port` for the rendezvous."""

    view: View
    # Each member's attempt number, so that a node ignores a proposal made for an earlier attempt.
    attempts: Sequence[int]
    port: int
    nonce: str


@dataclass(frozen=True)
class Status:
    info: NodeInfo
    state: State
    # The last committed view, and the pending ones after it. A newcomer has none.
    committed: View | None = None
    pending: Sequence[View] = ()
    attempt: int = 0
    gone: Sequence[str] = ()
    # The nodes that it hears from, and those of them that it can dial.
    hears: Sequence[str] = ()
    calls: Sequence[str] = ()
    # It could lead a quorum, or does not know yet.
    can_lead: bool = True
    proposal: Proposal | None = None
    reason: str = ""
    was_stopped: bool = False
    # The holder of its run folder's writer lease. Nodes that share a disk see the same.
    lease: Term | None = None

    @property
    def node(self) -> str:
        return self.info.node

    @property
    def own_view(self) -> View | None:
        """None for a newcomer, which knows of a view but has been in none."""
        return self.committed if self.committed and self.node in self.committed.nodes else None

    @staticmethod
    def parse(raw: dict[str, Any]) -> "Status":
        committed, proposal = raw["committed"], raw["proposal"]
        parts: dict[str, Any] = {
            "info": NodeInfo(**raw["info"]),
            "committed": committed and View.parse(committed),
            "pending": [View.parse(view) for view in raw["pending"]],
            "lease": raw["lease"] and Term(*raw["lease"]),
            "proposal": proposal and Proposal(**proposal | {"view": View.parse(proposal["view"])}),
        }
        return Status(**raw | parts)


def newest(statuses: Iterable[Status]) -> View:
    views = (status.committed for status in statuses if status.committed)
    return max(views, key=lambda view: view.order, default=View(-1, ()))


def may_go_on(side: Sequence[Status], gone: Collection[str], last: View) -> bool:
    """Whether `side` has a quorum. `last` is the newest committed view that it knows of."""
    if last.anchor:  # It stays rank 0.
        return side[0].node == last.anchor.node
    present = {status.node for status in side}
    pending = [view for status in side for view in status.pending if view.epoch > last.epoch]
    # A pending view whose members have all ended needs no majority.
    return last.is_carried_by(present, gone) and all(
        view.is_carried_by(present, gone) or not view.leader(gone) for view in pending
    )


def holds_half(side: Collection[str], view: View, gone: Collection[str]) -> bool:
    counted = {*view.nodes} - {*gone}
    return bool(counted) and 2 * len(counted.intersection(side)) >= len(counted)


def are_rivals(one: Status, other: Status) -> bool:
    """Whether each has continued without the other."""
    if not (one.own_view and other.own_view):
        return False
    return not (
        one.own_view.succeeds(Term(other.node, other.own_view.epoch))
        or other.own_view.succeeds(Term(one.node, one.own_view.epoch))
    )


def seniority(node: str, last: View) -> tuple[int, str]:
    """A sort key: members in rank order, and then the others."""
    return last.nodes.index(node) if node in last.nodes else len(last.nodes), node


def side_of(first: Status, seekers: Iterable[Status], last: View) -> list[Status]:
    """`first`, and by seniority the seekers that can dial it and are in contact with each other."""
    side = [first]
    for status in sorted(seekers, key=lambda status: seniority(status.node, last)):
        if first.node in status.calls and all(
            other.node in status.hears or status.node in other.hears for other in side
        ):
            side.append(status)
    return side


def next_view(side: Sequence[Status], gone: Collection[str], last: View) -> View:
    views = [view for status in side for view in (status.committed, *status.pending) if view]
    former = [Missing(info, view.epoch) for view in views for info in view.members]
    former += [missing for view in views for missing in view.missing]
    latest = {x.info.node: x for x in sorted(former, key=lambda x: x.epoch)}
    accounted_for = {*gone, *(status.node for status in side)}
    return View(
        max(view.epoch for view in (last, *views)) + 1,
        [status.info for status in side],
        [missing for node, missing in latest.items() if node not in accounted_for],
    )
