"""`Fleet`: a job's ranks over time. It hands out a new `Group` whenever they change.

    with Fleet(group, seat, settings, slot) as fleet:
        fleet.outlast(work)      # work(group) starts again on each new group

`work` brings all ranks to the `newest` state, and then takes steps: `let_in` before each, and
`share` as its last collective.

With `may_fork`, both halves of a split go on. Each keeps calling the other. Once they are in
touch, the side with the older membership leaves its group between two steps and knocks, as a
newcomer would. That only decides the order of the ranks: the state is that of the side which is
further along.
"""

import hmac
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import psutil

from mlxcluster import cancel
from mlxcluster.cluster import interrupts, live
from mlxcluster.cluster.placement import MAX_NODES, PlacementSettings, Slot
from mlxcluster.cluster.seat import Seat
from mlxcluster.cluster.survival import quorum, reunion
from mlxcluster.cluster.survival.contacts import Contacts
from mlxcluster.cluster.survival.quorum import Card, Status, Term, View
from mlxcluster.cluster.survival.reunion import Side
from mlxcluster.cluster.survival.roll import Roll
from mlxcluster.cluster.survival.search import Ended, LeftOut, Search, TooFew
from mlxcluster.collectives import Group
from mlxcluster.collectives.group import DEFERENCE_S
from mlxcluster.errors import Leaving, PeerLost
from mlxcluster.transport.mail import Letter
from mlxcluster.transport.routes import Route

log = logging.getLogger(__name__)

T = TypeVar("T")

# A node that was let in and did not make it is not asked again for this long.
SHUT_OUT_S = 30.0
# A newcomer has nothing to save, so it soon gives up on a run that it cannot reach.
NEWCOMER_PATIENCE_S = 30.0


class _StartOver(BaseException):
    """Unwinds `work`, on every rank at the same step. A user's `except Exception` lets it by."""


class Newest(NamedTuple):
    """Who holds the newest committed state, and who lacks it."""

    rank: int
    behind: list[int]


class Fleet:
    # Of this process's last fleet, so that a launcher can order those of a program with several.
    _last_epoch: ClassVar[int] = -1

    def __init__(
        self,
        group: Group,
        seat: Seat,
        settings: PlacementSettings,
        slot: Slot,
        terms: Mapping[str, Any] | None = None,
        *,
        is_anchor: bool = False,
        may_fork: bool = False,
    ) -> None:
        """A collective. `terms` is what a node that comes later must know before it starts.

        Rank 0 may be the anchor, as a server's is. The job then lasts just as long as it does.
        A job `may_fork` if no harm comes of two sides doing the same steps at once.
        """
        self.group, self.node, self.is_stopping = group, secrets.token_hex(6), False
        self._seat, self._settings, self._slot = seat, settings, slot
        self._may_fork = may_fork
        # Who holds what this rank would write to. A side that does not succeed them cannot go on.
        self.lease: Callable[[], Term | None] = lambda: None
        self._takes_newcomers = seat.is_nearby and Fleet._last_epoch < 0
        given = self._takes_newcomers and seat.ticket and seat.ticket.contacts
        contacts = Contacts.parse(given) if given else None
        self.terms = contacts.terms if contacts else dict(terms or {})
        self._key = contacts.key if contacts else _key_for(group)
        self._roll = self._open_roll() if seat.outlasts_a_loss else None
        if self._roll and is_anchor:
            self._roll.say(card=replace(self._roll.mine.card, is_anchor=True))
        self._invited: list[Card] = []
        self._shut_out: dict[str, float] = {}
        self._ever_seen: dict[str, Card] = {}
        self._other_half: set[str] = set()  # Nodes that were enough to go on when they were lost.
        self._in_step = View(-1, ())  # The last membership whose state this rank held.
        self.blamed: str | None = None  # The node whose loss ended the last group.
        # Until a newcomer has settled in, its failure is its own.
        self.is_unproven, self._is_finished = contacts is not None, False
        if self._roll and contacts:
            self.view = contacts.view
            self._roll.routes |= contacts.routes()
            self._roll.say(committed=self.view)
        else:
            card = self._roll.mine.card if self._roll else Card(self.node, "", 0, ())
            cards, epochs = zip(*group.gather_json([asdict(card), Fleet._last_epoch]), strict=True)
            self._enter(group, View(max(epochs) + 1, [Card(**theirs) for theirs in cards]))

    def outlast(
        self, work: Callable[[Group], T], on_stranded: Callable[[], None] = lambda: None
    ) -> T:
        """`work`'s result, once it has ended on every rank of one group.

        `on_stranded` is called when this rank is among too few to go on, and so should save.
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
            except _StartOver:
                self._regroup(None, on_stranded)
            except PeerLost as error:
                if not self._regroup(error, on_stranded, has_finished=bool(results)):
                    break
        self._is_finished = True
        return results[0]

    def newest(self, step: int | None) -> Newest | None:
        """`step` is this rank's last, or None if it does not hold the state.

        A rank that was away may have committed a step that the others then did again, so the
        later membership counts first. Where the job may fork, the later step does.
        """
        mark = [step, self._in_step.order] if self._may_fork else [self._in_step.order, step]
        marks = self.share(None if step is None else mark)
        if not (best := max(filter(None, marks), default=None)):
            return None
        return Newest(marks.index(best), [rank for rank, x in enumerate(marks) if x != best])

    def hand_over(self, newest: Newest, give: Callable[[], Letter]) -> Letter | None:
        """The state, on the ranks that are behind."""
        if self.group.rank == newest.rank and newest.behind:
            self.group.post(give(), newest.behind, "state", "the handing over of the state")
        is_behind = self.group.rank in newest.behind
        return self.group.collect(newest.rank, "state", None) if is_behind else None

    def tell_who_won(self, winner: int, step: int | None) -> None:
        """If sides that were apart have met. `step` is where this rank could have gone on from."""
        if not self._may_fork:
            return
        group = self.group
        sides = [Side(*side) for side in group.gather_json([step, self._in_step.nodes])]
        if not (losers := reunion.losers(sides, self.view.nodes, winner)):
            return
        text = reunion.verdict(sides, winner, losers[0], group.name)
        if group.rank == 0:
            live.event(text)
        speaks = self._seat.is_nearby or group.rank in (winner, losers[0])
        if step is not None:
            ours = "takes over that history" if group.rank in losers else "keeps its history"
            text += f" This side {ours}."
        log.log(logging.INFO if speaks else logging.DEBUG, text)

    def now_in_step(self) -> None:
        """This rank holds the state that its group goes on from."""
        self._in_step = self.view

    def share(self, value: Any, *, stop: bool = False, is_last: bool = False) -> list[Any]:
        """Every rank's JSON value. With it they agree on `is_stopping`, and on whom to let in."""
        stop = stop or self.is_stopping or any(rival.was_stopped for rival in self._rivals())
        knocking = [asdict(card) for card in self._knocking(is_last=is_last)]
        mine = [value, knocking, live.stop_requested() or stop]
        values, by_rank, stops = zip(*self.group.gather_json(mine), strict=True)
        self.is_stopping = any(stops)
        cards = {card["node"]: Card(**card) for cards in by_rank for card in cards}
        if self._roll:  # One that cannot call some rank may be able to take its call.
            self._roll.keep_calling([*self.missing, *cards.values()])
        heard_by_all = set(cards).intersection(*({c["node"] for c in some} for some in by_rank))
        self._invited = [cards[node] for node in sorted(heard_by_all)]
        return list(values)

    @property
    def has_newcomers(self) -> bool:
        return bool(self._invited)

    @property
    def missing(self) -> list[Card]:
        """The nodes that may have gone on as another side."""
        cards = [missing.card for missing in self.view.missing] if self._may_fork else []
        return [card for card in cards if card.node not in self._gone]

    @property
    def other_half(self) -> list[Card]:
        """Those of the missing that were enough to go on, and may still be running."""
        running = self._other_half - (self._roll.hung_up if self._roll else set())
        return [card for card in self.missing if card.node in running]

    def succeeds(self, lease: Term) -> bool:
        return self.view.succeeds(lease, self._gone)

    def others_may_go_on(self, error: BaseException | None) -> bool:
        """Whether that error ends only this node's part."""
        return isinstance(error, KeyboardInterrupt | Leaving | LeftOut) or self.is_unproven

    def let_in(self) -> None:
        """Between steps: if the last `share` found newcomers, start `work` again with them."""
        self.is_unproven = False
        if self._invited:
            self.start_over()

    def last_call(self) -> None:
        """After the last step: meet whoever is in reach, so that all end with the result."""
        if self._may_fork and self._roll:
            self.share(None, is_last=True)
            if not self.is_stopping:
                self.let_in()

    def start_over(self) -> NoReturn:
        """On every rank at once: look for the next group, and start `work` again."""
        raise _StartOver

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """The group stays open if all went well."""
        if self._roll:
            is_alone = isinstance(error, TooFew) or self.others_may_go_on(error)
            state = "done" if self._is_finished else "left" if is_alone else "failed"
            failure = self.group.failure_of(error)
            reason = failure.message if failure else ""
            self._roll.say(state=state, reason=reason, was_stopped=self.is_stopping)
            self._roll.close([*self._ever_seen.values(), *self.missing, *self._knocking()])
        if self._is_finished:
            self._post(is_over=True)
        if error:
            self.group.__exit__(kind, error, traceback)

    @property
    def _gone(self) -> set[str]:
        return set(self._roll.gone) if self._roll else set()

    def _open_roll(self) -> Roll:
        ticket = self._seat.ticket
        is_chosen = ticket.lead if ticket and self._seat.is_nearby else self._settings.lead
        roll = Roll(self._key, self.node, _precedence(is_chosen), loopback_only=self._seat.one_host)
        if ticket and ticket.job_folder:
            # Our launcher holds that folder alone, so the nodes that ran in it before have ended.
            with Path(ticket.job_folder, "nodes").open("a+", encoding="utf-8") as file:
                file.seek(0)
                roll.gone.update(file.read().split())
                print(self.node, file=file)
            roll.on_passed_over = interrupts.interrupt_main  # It has stalled, and nobody waits.
        return roll

    def _regroup(
        self, error: PeerLost | None, on_stranded: Callable[[], None], *, has_finished: bool = False
    ) -> bool:
        """False if the others have finished, as this rank had."""
        if not self._roll:
            if error and self.group.size > 1:
                raise error
            return True
        search = self._leave_group(self._roll, error, on_stranded)
        try:
            with cancel.by(_give_up_if_asked):
                group = search.run()
        except Ended as end:
            if end.is_done and has_finished:
                return False
            raise (LeftOut if end.is_done else PeerLost)(
                error.rank if error else 0, str(end)
            ) from None
        except (TooFew, LeftOut) as end:
            raise (type(end)(error.rank, f"{error}. {end}") if error else end) from None
        assert self._roll.mine.committed
        self._enter(group, self._roll.mine.committed)
        self._tell_what_changed(search.last, error)
        return True

    def _leave_group(
        self, roll: Roll, error: PeerLost | None, on_stranded: Callable[[], None]
    ) -> Search:
        def stranded(situation: str) -> None:
            live.update(status="cut off")
            on_stranded()
            log.warning(f"{error}. {situation}" if error else situation)

        live.update(status="regrouping" if error else "joining")
        roll.say(state="seeking", hopeful=True)
        settings, members = self._settings, self.view.nodes
        if self._may_fork:
            roll.forget_all_but(members)
        if self.node not in members:
            members = []
            settings = replace(settings, rejoin_timeout=NEWCOMER_PATIENCE_S)
        silent_s = {node: self.group.silent_s(rank) for rank, node in enumerate(members)}
        self.blamed = blamed = members[error.rank] if error else None
        self.group.abandon(error)
        if blamed in roll.heard and roll.heard[blamed].status.state == "left":
            time.sleep(DEFERENCE_S)  # The Ctrl-C that stopped it may be on its way here too.
        return Search(
            roll=roll,
            key=self._key,
            settings=settings,
            slot=self._slot,
            one_host=self._seat.one_host,
            invited=[] if error else self._invited,
            blamed=blamed,
            silent_s=silent_s,
            on_stranded=stranded,
            may_fork=self._may_fork,
            lease=self.lease,
        )

    def _enter(self, group: Group, view: View) -> None:
        for card in self._invited:
            if card.node not in view.nodes:
                self._shut_out[card.node] = time.monotonic() + SHUT_OUT_S
        self._ever_seen |= {card.node: card for card in view.members}
        self.group, self.view, self._invited, Fleet._last_epoch = group, view, [], view.epoch
        live.attach(group, view.nodes)
        if self._roll:
            self._roll.say(committed=view)
            for rank, card in enumerate(view.members):
                if address := group.address(rank):  # Behind NAT, its own list lacks this one.
                    self._roll.routes.setdefault(card.node, Route(address, card.port))
        self._post(takes_newcomers=self._takes_newcomers and len(view.members) < MAX_NODES)

    def _post(self, **how: Any) -> None:
        if self._roll and self._seat.ticket:
            Contacts(self._key, self.node, self.view, self.terms, **how).post(self._seat.ticket)

    def _tell_what_changed(self, before: View, error: PeerLost | None) -> None:
        group, level = self.group, logging.INFO
        fresh = [rank for rank, node in enumerate(self.view.nodes) if node not in before.nodes]
        news = [f"{group.name(rank)} has joined" for rank in fresh]
        if error and self.node in before.nodes:
            news, level = [str(error), *news], logging.WARNING
        if news:
            text = "; ".join([*news, f"going on with {group.size} rank{'s' * (group.size > 1)}"])
            if error and self._may_be_rivalled(before):
                text += f". {reunion.FORECAST}"
                self._other_half |= {*before.nodes} - {*self.view.nodes}
            log.log(level if group.rank == 0 or self._seat.is_nearby else logging.DEBUG, text)
            if group.rank == 0:
                live.event(text)

    def _may_be_rivalled(self, before: View) -> bool:
        ended = self._roll.hung_up if self._roll else ()
        others = [card.node for card in self.missing if card.node not in ended]
        is_half = quorum.holds_half(others, before, self._gone)
        return is_half and len(others) >= self._settings.min_nodes and not self._seat.one_host

    def _rivals(self) -> list[Status]:
        if not (roll := self._roll) or not self._may_fork:
            return []
        statuses = (heard.status for heard in roll.heard.copy().values())
        return [status for status in statuses if quorum.are_rivals(roll.mine, status)]

    def _knocking(self, *, is_last: bool = False) -> Sequence[Card]:
        """Of two sides that are at work, only one waits for the other, which might be stalled."""
        now, fresh = time.monotonic(), self._roll.fresh().values() if self._roll else ()
        awaited = {
            rival.node
            for rival in self._rivals()
            if rival.state == "working"
            and (is_last or quorum.newest([rival]).order > self.view.order)
        }
        return [
            status.card
            for status in fresh
            if (status.state == "seeking" or status.node in awaited)
            and status.node not in self.view.nodes
            and self._shut_out.get(status.node, now) <= now
        ]


def _key_for(group: Group) -> str:
    """From the job's secret, which no link that is left unencrypted may carry."""
    salt = group.gather_json(secrets.token_hex(16))[0]
    return hmac.digest(group.secret or secrets.token_bytes(32), salt.encode(), "sha256").hex()


def _precedence(is_chosen: bool) -> int:
    """A machine that cannot be folded shut makes the better tie-breaker."""
    try:
        has_battery = psutil.sensors_battery() is not None
    except (AttributeError, OSError, NotImplementedError):
        has_battery = False
    return 2 if is_chosen else 0 if has_battery else 1


def _give_up_if_asked() -> None:
    if live.stop_requested():
        raise KeyboardInterrupt
