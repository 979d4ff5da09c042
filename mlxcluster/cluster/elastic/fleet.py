"""`Fleet`: a job's ranks over time. It forms a new `Group` whenever they change.

    with Fleet(group, rank_env, settings, placement) as fleet:
        fleet.run_elastic(work)      # work(group) starts again on each new group

`work` brings all ranks to the `newest` state, and then takes steps: `admit_newcomers` before each,
and `share` as its last collective.

With `may_fork`, both sides of a partition continue, and each keeps dialing the other. Once they are
in contact, the side with the older view leaves its group between two steps and applies as a
newcomer. That only decides the order of the ranks: the side with more steps supplies the state.
"""

import hmac
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import psutil

from mlxcluster import cancel, units
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic import merge, quorum
from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.elastic.membership import Membership
from mlxcluster.cluster.elastic.merge import Side
from mlxcluster.cluster.elastic.quorum import NodeInfo, Status, Term, View
from mlxcluster.cluster.elastic.view_change import Ended, LeftOut, TooFew, ViewChange
from mlxcluster.cluster.launch import interrupts
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import MAX_NODES, Placement, PlacementSettings
from mlxcluster.collectives import Group
from mlxcluster.collectives.group import DEFERENCE_S
from mlxcluster.errors import Leaving, PeerLost
from mlxcluster.transport.mailbox import Message
from mlxcluster.transport.routes import Route

log = logging.getLogger(__name__)

T = TypeVar("T")

# A node that was invited and failed to join is not invited again for this long.
BARRED_S = 30.0
# A newcomer has nothing to save, so it soon gives up on a run that it cannot reach.
NEWCOMER_PATIENCE_S = 30.0


class _Restart(BaseException):
    """Unwinds `work` on every rank at the same step, past a user's `except Exception`."""


class Newest(NamedTuple):
    """Who holds the newest committed state, and who lacks it."""

    rank: int
    behind: list[int]


class Fleet:
    # The epoch of this process's last fleet, so that epochs keep rising across a program's fleets.
    _last_epoch: ClassVar[int] = -1

    def __init__(
        self,
        group: Group,
        rank_env: RankEnv,
        settings: PlacementSettings,
        placement: Placement,
        terms: Mapping[str, Any] | None = None,
        *,
        is_anchor: bool = False,
        may_fork: bool = False,
    ) -> None:
        """A collective. `terms` is the configuration that a late node needs before it starts.

        Rank 0 may be the anchor, as a server's is. The job then lasts exactly as long as it does. A
        job `may_fork` if it is harmless for two sides of a partition to run the same steps.
        """
        self.group, self.node, self.is_stopping = group, secrets.token_hex(6), False
        self._rank_env, self._settings, self._placement = rank_env, settings, placement
        self._may_fork = may_fork
        # The holder of the run folder's writer lease. A view that does not succeed it is fenced.
        self.lease: Callable[[], Term | None] = lambda: None
        self._takes_newcomers = rank_env.is_nearby and Fleet._last_epoch < 0
        given = self._takes_newcomers and rank_env.spec and rank_env.spec.contacts
        contacts = Contacts.parse(given) if given else None
        self.terms = contacts.terms if contacts else dict(terms or {})
        self._key = contacts.key if contacts else _key_for(group)
        self._membership = self._open_membership() if rank_env.is_elastic else None
        if self._membership and is_anchor:
            self._membership.update(info=replace(self._membership.mine.info, is_anchor=True))
        self._invited: list[NodeInfo] = []
        self._barred_until: dict[str, float] = {}
        self._ever_seen: dict[str, NodeInfo] = {}
        self._other_half: set[str] = set()  # Lost nodes that were numerous enough to continue.
        self._synced_view = View(-1, ())  # The last view whose state this rank held.
        self.blamed: str | None = None  # The node whose loss ended the last group.
        # Until a newcomer has joined a step, its failure does not end the job.
        self.is_unproven, self._is_finished = contacts is not None, False
        if self._membership and contacts:
            self.view = contacts.view
            self._membership.routes |= contacts.routes()
            self._membership.update(committed=self.view)
        else:
            info = (
                self._membership.mine.info if self._membership else NodeInfo(self.node, "", 0, ())
            )
            infos, epochs = zip(*group.gather_json([asdict(info), Fleet._last_epoch]), strict=True)
            self._enter(group, View(max(epochs) + 1, [NodeInfo(**theirs) for theirs in infos]))

    def run_elastic(
        self, work: Callable[[Group], T], on_stranded: Callable[[], None] = lambda: None
    ) -> T:
        """Run `work` until it has finished on every rank of one group, and return its result.

        `on_stranded` is called when this rank's side has no quorum, so that it can save.
        """
        if self.node not in self.view.nodes:
            self._regroup(None, on_stranded)
        results: list[T] = []
        while True:
            try:
                with cancel.by(self.group.check):
                    results = [work(self.group)]
                self.group.barrier()
                break
            except _Restart:
                self._regroup(None, on_stranded)
            except PeerLost as error:
                if not self._regroup(error, on_stranded, has_finished=bool(results)):
                    break
        self._is_finished = True
        return results[0]

    def newest(self, step: int | None) -> Newest | None:
        """Find the newest state. `step` is this rank's last, or None if it holds no state.

        A rank that was cut off may have committed a step that the others then redid, so the later
        view wins. If the job may fork, the later step wins.
        """
        mark = (
            [step, self._synced_view.order] if self._may_fork else [self._synced_view.order, step]
        )
        marks = self.share(None if step is None else mark)
        if not (best := max(filter(None, marks), default=None)):
            return None
        return Newest(marks.index(best), [rank for rank, x in enumerate(marks) if x != best])

    def transfer_state(self, newest: Newest, give: Callable[[], Message]) -> Message | None:
        """Send the newest state to the ranks that are behind, which return it."""
        if self.group.rank == newest.rank and newest.behind:
            self.group.send_message(give(), newest.behind, "state", "the handing over of the state")
        is_behind = self.group.rank in newest.behind
        return self.group.recv_message(newest.rank, "state", None) if is_behind else None

    def report_merge(self, winner: int, step: int | None) -> None:
        """Log which side won, if a partition has just healed. `step` is this rank's last."""
        if not self._may_fork:
            return
        group = self.group
        sides = [Side(*side) for side in group.gather_json([step, self._synced_view.nodes])]
        if not (losers := merge.losers(sides, self.view.nodes, winner)):
            return
        text = merge.verdict(sides, winner, losers[0], group.name)
        if group.rank == 0:
            telemetry.event(text)
        speaks = self._rank_env.is_nearby or group.rank in (winner, losers[0])
        if step is not None:
            ours = "takes over that history" if group.rank in losers else "keeps its history"
            text += f" This side {ours}."
        log.log(logging.INFO if speaks else logging.DEBUG, text)

    def amend_terms(self, **terms: Any) -> None:
        """For the nodes that come from now on."""
        if self.terms | terms != self.terms:
            self.terms |= terms
            self._publish_view()

    def mark_synced(self) -> None:
        """Record that this rank now holds its group's state."""
        self._synced_view = self.view

    def share(self, value: Any, *, stop: bool = False, is_last: bool = False) -> list[Any]:
        """All-gather a JSON value, and agree on `is_stopping` and on the nodes to admit."""
        stop = stop or self.is_stopping or any(rival.was_stopped for rival in self._rivals())
        applicants = [asdict(info) for info in self._applicants(is_last=is_last)]
        mine = [value, applicants, telemetry.stop_requested() or stop]
        values, by_rank, stops = zip(*self.group.gather_json(mine), strict=True)
        self.is_stopping = any(stops)
        infos = {info["node"]: NodeInfo(**info) for infos in by_rank for info in infos}
        # Dial the applicants too, since a node that cannot reach us may be reachable.
        if self._membership:
            self._membership.gossip_with([*self.missing, *infos.values()])
        heard_by_all = set(infos).intersection(*({c["node"] for c in some} for some in by_rank))
        self._invited = [infos[node] for node in sorted(heard_by_all)]
        return list(values)

    @property
    def has_newcomers(self) -> bool:
        return bool(self._invited)

    @property
    def missing(self) -> list[NodeInfo]:
        """The nodes that may be running as another side of a partition."""
        infos = [missing.info for missing in self.view.missing] if self._may_fork else []
        return [info for info in infos if info.node not in self._gone]

    @property
    def other_half(self) -> list[NodeInfo]:
        """The missing nodes, if they were enough to continue and may still be running."""
        running = self._other_half - (self._membership.hung_up if self._membership else set())
        return [info for info in self.missing if info.node in running]

    def succeeds(self, lease: Term) -> bool:
        return self.view.succeeds(lease, self._gone)

    def others_may_go_on(self, error: BaseException | None) -> bool:
        """Whether that error ends only this node's part."""
        return isinstance(error, KeyboardInterrupt | Leaving | LeftOut) or self.is_unproven

    def admit_newcomers(self) -> None:
        """Between steps: if the last `share` found newcomers, start `work` again with them."""
        self.is_unproven = False
        if self._invited:
            self.restart()

    def admit_before_exit(self) -> None:
        """After the last step: admit every node in reach, so that all end with the result."""
        if self._may_fork and self._membership:
            self.share(None, is_last=True)
            if not self.is_stopping:
                self.admit_newcomers()

    def restart(self) -> NoReturn:
        """On every rank at once: form the next group, and start `work` again."""
        raise _Restart

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The group stays open if all went well."""
        if self._membership:
            is_alone = isinstance(error, TooFew) or self.others_may_go_on(error)
            state = "done" if self._is_finished else "left" if is_alone else "failed"
            failure = self.group.failure_of(error)
            reason = failure.message if failure else ""
            self._membership.update(state=state, reason=reason, was_stopped=self.is_stopping)
            self._membership.close([*self._ever_seen.values(), *self.missing, *self._applicants()])
        if self._is_finished:
            self._publish(is_over=True)
        if error:
            self.group.__exit__(kind, error, traceback)

    @property
    def _gone(self) -> set[str]:
        return set(self._membership.gone) if self._membership else set()

    def _open_membership(self) -> Membership:
        spec = self._rank_env.spec
        is_chosen = spec.lead if spec and self._rank_env.is_nearby else self._settings.lead
        membership = Membership(
            self._key, self.node, _precedence(is_chosen), loopback_only=self._rank_env.one_host
        )
        if spec and spec.job_folder:
            # Our launcher locks that folder, so the nodes that used it before have ended.
            with Path(spec.job_folder, "nodes").open("a+", encoding="utf-8") as file:
                file.seek(0)
                membership.gone.update(file.read().split())
                print(self.node, file=file)
            # This node stalled, and the job ended without it.
            membership.on_excluded = interrupts.interrupt_main
        return membership

    def _regroup(
        self, error: PeerLost | None, on_stranded: Callable[[], None], *, has_finished: bool = False
    ) -> bool:
        """False if the others have finished, as this rank had."""
        if not self._membership:
            if error and self.group.size > 1:
                raise error
            return True
        view_change = self._leave_group(self._membership, error, on_stranded)
        try:
            with cancel.by(_give_up_if_asked):
                group = view_change.run()
        except Ended as end:
            if end.is_done and has_finished:
                return False
            raise (LeftOut if end.is_done else PeerLost)(
                error.rank if error else 0, str(end)
            ) from None
        except (TooFew, LeftOut) as end:
            raise (type(end)(error.rank, f"{error}. {end}") if error else end) from None
        assert self._membership.mine.committed
        self._enter(group, self._membership.mine.committed)
        self._log_change(view_change.last, error)
        return True

    def _leave_group(
        self, membership: Membership, error: PeerLost | None, on_stranded: Callable[[], None]
    ) -> ViewChange:
        def stranded(situation: str) -> None:
            telemetry.update(status="cut off")
            on_stranded()
            log.warning(f"{error}. {situation}" if error else situation)

        telemetry.update(status="regrouping" if error else "joining")
        membership.update(state="seeking", can_lead=True)
        settings, members = self._settings, self.view.nodes
        if self._may_fork:
            membership.forget_all_but(members)
        if self.node not in members:
            members = []
            settings = replace(settings, rejoin_timeout=NEWCOMER_PATIENCE_S)
        silent_s = {node: self.group.silent_s(rank) for rank, node in enumerate(members)}
        self.blamed = blamed = members[error.rank] if error else None
        self.group.abandon(error)
        if blamed in membership.heard and membership.heard[blamed].status.state == "left":
            time.sleep(DEFERENCE_S)  # The Ctrl-C that stopped it may be on its way here too.
        return ViewChange(
            membership=membership,
            key=self._key,
            settings=settings,
            placement=self._placement,
            one_host=self._rank_env.one_host,
            invited=[] if error else self._invited,
            blamed=blamed,
            silent_s=silent_s,
            on_stranded=stranded,
            may_fork=self._may_fork,
            lease=self.lease,
        )

    def _enter(self, group: Group, view: View) -> None:
        for info in self._invited:
            if info.node not in view.nodes:
                self._barred_until[info.node] = time.monotonic() + BARRED_S
        self._ever_seen |= {info.node: info for info in view.members}
        self.group, self.view, self._invited, Fleet._last_epoch = group, view, [], view.epoch
        telemetry.attach(group, view.nodes)
        if self._membership:
            self._membership.update(committed=view)
            for rank, info in enumerate(view.members):
                # Behind NAT, a node's own list lacks this address.
                if address := group.address(rank):
                    self._membership.routes.setdefault(info.node, Route(address, info.port))
        self._publish_view()

    def _publish_view(self) -> None:
        self._publish(takes_newcomers=self._takes_newcomers and len(self.view.members) < MAX_NODES)

    def _publish(self, **how: Any) -> None:
        if self._membership and self._rank_env.spec:
            Contacts(self._key, self.node, self.view, self.terms, **how).publish(
                self._rank_env.spec
            )

    def _log_change(self, before: View, error: PeerLost | None) -> None:
        group, level = self.group, logging.INFO
        fresh = [rank for rank, node in enumerate(self.view.nodes) if node not in before.nodes]
        news = [f"{group.name(rank)} has joined" for rank in fresh]
        if error and self.node in before.nodes:
            news, level = [str(error), *news], logging.WARNING
        if news:
            text = "; ".join([*news, f"going on with {units.count(group.size, 'rank')}"])
            if error and self._may_be_rivalled(before):
                text += f". {merge.FORECAST}"
                self._other_half |= {*before.nodes} - {*self.view.nodes}
            log.log(level if group.rank == 0 or self._rank_env.is_nearby else logging.DEBUG, text)
            if group.rank == 0:
                telemetry.event(text)

    def _may_be_rivalled(self, before: View) -> bool:
        ended = self._membership.hung_up if self._membership else ()
        others = [info.node for info in self.missing if info.node not in ended]
        is_half = quorum.holds_half(others, before, self._gone)
        return is_half and len(others) >= self._settings.min_nodes and not self._rank_env.one_host

    def _rivals(self) -> list[Status]:
        if not (membership := self._membership) or not self._may_fork:
            return []
        statuses = (heard.status for heard in membership.heard.copy().values())
        return [status for status in statuses if quorum.are_rivals(membership.mine, status)]

    def _applicants(self, *, is_last: bool = False) -> Sequence[NodeInfo]:
        """The nodes that want to join. Of two running sides only one waits, as one may stall."""
        now, fresh = time.monotonic(), self._membership.fresh().values() if self._membership else ()
        awaited = {
            rival.node
            for rival in self._rivals()
            if rival.state == "working"
            and (is_last or quorum.newest([rival]).order > self.view.order)
        }
        return [
            status.info
            for status in fresh
            if (status.state == "seeking" or status.node in awaited)
            and status.node not in self.view.nodes
            and self._barred_until.get(status.node, now) <= now
        ]


def _key_for(group: Group) -> str:
    """A key derived from the job's secret, which must never cross an unencrypted link."""
    salt = group.gather_json(secrets.token_hex(16))[0]
    return hmac.digest(group.secret or secrets.token_bytes(32), salt.encode(), "sha256").hex()


def _precedence(is_chosen: bool) -> int:
    """Prefer a machine without a battery as the tie-breaker, since a laptop may be closed."""
    try:
        has_battery = psutil.sensors_battery() is not None
    except (AttributeError, OSError, NotImplementedError):
        has_battery = False
    return 2 if is_chosen else 0 if has_battery else 1


def _give_up_if_asked() -> None:
    if telemetry.stop_requested():
        raise KeyboardInterrupt
