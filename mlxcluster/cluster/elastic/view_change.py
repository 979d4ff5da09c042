"""One node's part in a view change, which forms the next group.

It waits for the members that may still come. Then the most senior node with a quorum proposes a
view, and its members hold a rendezvous as at the job's start. A node attends one rendezvous at a
time, so it is never in two groups.

If the job may fork, a half without the tie-breaker continues too, after a short wait.
"""

import contextlib
import logging
import random
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlxcluster import cancel
from mlxcluster.cluster.elastic import quorum
from mlxcluster.cluster.elastic.membership import Membership
from mlxcluster.cluster.elastic.quorum import NodeInfo, Proposal, Status, Term, View
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import Placement, PlacementSettings
from mlxcluster.cluster.rendezvous.join import assemble
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError, PeerLost
from mlxcluster.transport.handshake import Identity
from mlxcluster.transport.listener import RankListener

log = logging.getLogger(__name__)

POLL_S = 0.01
# How long a seeking node gets to contact all the others.
IN_TOUCH_S = 4.0
# After this many failed rendezvous, the members try one without newcomers.
TRIES_WITH_OUTSIDERS = 2
# The longest that a half without the tie-breaker waits after losing the other half. A short outage
# then causes no fork, and on a shared disk the tie-breaker has time to take the lease.
HALF_WAIT_S = 15.0
# A wait is logged only after this long, by when a dead process has been detected.
QUIET_S = 0.5


class TooFew(PeerLost):
    """No side has as many nodes as --min-nodes."""


class LeftOut(PeerLost):
    """This node could not rejoin, and the run may have continued without it."""


class Ended(ClusterError):
    """A member has finished the run, or has failed in a way that ends it."""

    def __init__(self, status: Status) -> None:
        super().__init__(status.reason or f"The run has ended on {status.info.host}.")
        self.is_done = status.state == "done"


@dataclass(kw_only=True)
class ViewChange:
    membership: Membership
    key: str
    settings: PlacementSettings
    placement: Placement
    one_host: bool
    invited: Sequence[NodeInfo] = ()
    blamed: str | None = None
    # For how long each member had been silent when the last group ended.
    silent_s: Mapping[str, float] = field(default_factory=dict)
    # Called once, if this node's side has no quorum.
    on_stranded: Callable[[str], None] = lambda _: None
    may_fork: bool = False
    lease: Callable[[], Term | None] = lambda: None

    def __post_init__(self) -> None:
        self.last = View(-1, ())  # The view that the next one follows.
        self._began, self._failed_rendezvous = time.monotonic(), 0
        self._seeking_since: dict[str, float] = {}
        self._stranded_since: float | None = None
        self._half_since: float | None = None
        self._has_told_of_wait = False

    def run(self) -> Group:
        self.membership.look_up_addresses()
        while True:
            cancel.check()
            try:
                if group := self._poll():
                    self.membership.gossip_with(())
                    return group
            except PeerLost as error:
                if isinstance(error, TooFew | LeftOut):
                    raise
                log.debug(f"A rendezvous failed: {error}")
                self._failed_rendezvous += 1
                self._give_up_if_late()
                # Jitter, so that two proposers do not keep colliding.
                time.sleep(random.uniform(0, 10 * POLL_S))
            time.sleep(POLL_S)

    def _poll(self) -> Group | None:
        membership = self.membership
        gone = set(membership.gone)
        me = membership.update(lease=self.lease())
        fresh = membership.fresh()
        known = [me, *(heard.status for heard in membership.heard.copy().values())]
        self.last = last = quorum.newest(known)
        self._notice_the_end(known, last)
        seekers = [s for s in fresh.values() if s.state == "seeking" and s.node not in gone]
        pending = [info for view in me.pending for info in view.members]
        missing = [x.info for x in me.committed.missing] if me.committed and self.may_fork else []
        membership.gossip_with(
            [*self.invited, *missing, *pending, *last.members, *(s.info for s in seekers)]
        )
        for proposal in (status.proposal for status in seekers if status.proposal):
            if (me.node, me.attempt) in zip(proposal.view.nodes, proposal.attempts, strict=True):
                return self._attend(proposal)

        if self._failed_rendezvous % (TRIES_WITH_OUTSIDERS + 1) == TRIES_WITH_OUTSIDERS:
            seekers = [status for status in seekers if status.node in last.nodes]
        side = quorum.side_of(me, seekers, last)
        accounted_for = gone | {status.node for status in side}
        absent = {*last.nodes} - accounted_for
        if any(map(self._is_awaited, absent | {c.node for c in self.invited} - accounted_for)):
            self._half_since = None
            return None
        if max(len(side), len(absent)) < self._needed:
            least = self.settings.min_nodes
            raise TooFew(0, f"That leaves {len(side)}, and --min-nodes is {least}.")
        return self._decide(side, seekers, gone, len(absent))

    @property
    def _needed(self) -> int:
        """A run that was started with fewer than --min-nodes may grow, but not shrink."""
        return min(self.settings.min_nodes, len(self.last.members))

    def _decide(
        self, side: Sequence[Status], seekers: Sequence[Status], gone: set[str], absent: int
    ) -> Group | None:
        """Propose a view, or wait for one. `side` is this node and those that it could lead."""
        me, last, is_enough = side[0], self.last, len(side) >= self._needed
        view, own = quorum.next_view(side, gone, last), quorum.newest(s for s in side if s.own_view)
        is_carried = is_enough and quorum.may_go_on(side, gone, last)
        is_half = is_enough and self.may_fork and quorum.holds_half(view.nodes, own, gone)
        is_fenced = not all(view.succeeds(s.lease, gone) for s in side if s.lease)
        if is_half and not (is_carried or is_fenced):
            if self._waits_as_half({*own.nodes} - {*view.nodes, *gone}):
                self.membership.update(can_lead=False)
                return None
            self.last = own

        # A lone node that a seeker cannot dial lets that seeker host the rendezvous.
        is_guest = self.may_fork and len(side) == 1 and self._can_visit(seekers)
        can_lead = (is_carried or is_half) and not (is_fenced or is_guest)
        me = self.membership.update(can_lead=can_lead)
        first = min([me, *seekers], key=lambda s: (not s.can_lead, quorum.seniority(s.node, last)))
        if can_lead and first.node == me.node:
            return self._propose(side, view)
        if not first.can_lead and self._stranded_since is None:
            self._stranded_since = time.monotonic()
            count = f"{len(side)} of {len(side) + absent}"
            why = f"Only {count} nodes are in reach, which is too few to go on"
            if is_carried or is_half:
                why = "Other nodes have the run folder"
            limit = f"{self.settings.rejoin_timeout:g} s (--rejoin-timeout)"
            self.on_stranded(f"{why}. Trying to rejoin the others for {limit}.")
        self._give_up_if_late()
        return None

    def _waits_as_half(self, others: set[str]) -> bool:
        if others <= self.membership.hung_up:
            return False
        now, settings = time.monotonic(), self.settings
        self._half_since = since = self._half_since or now
        wait_s = min(HALF_WAIT_S, settings.timeout, settings.rejoin_timeout)
        if now > since + QUIET_S and not self._has_told_of_wait:
            self._has_told_of_wait = True
            log.warning(
                "Half of the nodes are out of reach, with the tie-breaker among them. Going on "
                f"without them in {wait_s:g} s."
            )
        return now < since + wait_s

    def _can_visit(self, seekers: Sequence[Status]) -> bool:
        return any(
            s.can_lead and s.own_view and s.node in self.membership.mine.calls for s in seekers
        )

    def _notice_the_end(self, known: Sequence[Status], last: View) -> None:
        for status in known:
            if status.state in ("failed", "done") and status.node in last.nodes:
                raise Ended(status)
        if (anchor := last.anchor) and anchor.node in self.membership.gone:
            raise Ended(Status(anchor, "left"))

    def _is_awaited(self, node: str) -> bool:
        now, heard = time.monotonic(), self.membership.heard.get(node)
        if heard and heard.is_fresh and heard.status.state == "seeking":
            return now < self._seeking_since.setdefault(node, now) + IN_TOUCH_S
        self._seeking_since.pop(node, None)
        if node in self.membership.hung_up:
            return False
        # It is busy, or stalled if it was blamed and is still in our view.
        if heard and heard.is_fresh:
            theirs, me = heard.status.committed, self.membership.mine.node
            has_stalled = node == self.blamed and not (theirs and me not in theirs.nodes)
            return not has_stalled and now < self._began + self.settings.stall_timeout
        last_word = max(heard.at if heard else -1e99, self._began - self.silent_s.get(node, 0.0))
        return now < last_word + self.settings.timeout

    def _give_up_if_late(self) -> None:
        since = self._stranded_since or self._began + self.settings.timeout
        if time.monotonic() > since + (limit_s := self.settings.rejoin_timeout):
            raise LeftOut(0, f"The other nodes did not come back in reach within {limit_s:g} s.")

    def _propose(self, side: Sequence[Status], view: View) -> Group:
        nonce = secrets.token_hex(8)
        with contextlib.closing(self._listener(view, nonce)) as listener:
            proposal = Proposal(view, [status.attempt for status in side], listener.port, nonce)
            self.membership.update(proposal=proposal)
            return self._rendezvous(proposal, listener, RankEnv(ports=(listener.port,)))

    def _attend(self, proposal: Proposal) -> Group:
        host, _, source = self.membership.routes[proposal.view.nodes[0]]
        with contextlib.closing(self._listener(proposal.view, proposal.nonce)) as listener:
            rank_env = RankEnv(hosts=(host,), ports=(proposal.port,), source=source)
            return self._rendezvous(proposal, listener, rank_env)

    def _listener(self, view: View, nonce: str) -> RankListener:
        rank, size = view.nodes.index(self.membership.mine.node), len(view.members)
        me = Identity(rank, size, bytes.fromhex(self.key), nonce, view.epoch, self.settings.encrypt)
        return RankListener(me, [0], loopback_only=self.one_host)

    def _rendezvous(self, proposal: Proposal, listener: RankListener, rank_env: RankEnv) -> Group:
        membership, view = self.membership, proposal.view
        rank_env = replace(
            rank_env, rank=listener.me.rank, size=listener.me.size, one_host=self.one_host
        )
        # A communicator cannot be set up twice, or for other ranks than it started with.
        links = replace(self.settings, transport="socket")
        try:
            with contextlib.ExitStack() as on_error:
                with cancel.by(lambda: self._check_on(proposal)):
                    group = on_error.enter_context(
                        assemble(listener, rank_env, links, self.placement)
                    )
                membership.update(pending=[*membership.mine.pending, view])
                group.barrier()
                membership.update(state="working", committed=view, pending=[])
                on_error.pop_all()
                return group
        finally:
            membership.update(attempt=membership.mine.attempt + 1, proposal=None)

    def _check_on(self, proposal: Proposal) -> None:
        """Abort the rendezvous as soon as one of its members has."""
        membership, now = self.membership, time.monotonic()
        for rank, (info, attempt) in enumerate(
            zip(proposal.view.members, proposal.attempts, strict=True)
        ):
            heard = membership.heard.get(info.node)
            heard = heard if heard and heard.at > self._began else None
            has_moved_on = heard and heard.status.attempt > attempt
            is_silent = heard and now - heard.at > self.settings.timeout
            if has_moved_on or is_silent or info.node in membership.gone | membership.hung_up:
                raise PeerLost(rank, f"{info.host} did not come")
