"""The ranks of a group at work on one step's rollouts.

They share out the sampling by their speeds, and tell each other the tokens and the rewards, which
are small. Then they share out the learning anew, since the completions' lengths are known by now.
So a group may be sampled on some ranks and learned from on others, and no result shows where.

With a lag, sampling is for a later step. Then nobody waits between the two, and one rank can
sample while another learns.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from applications.grpo.dealing import Piece, Work, Worker, deal, waits
from applications.grpo.objective import Rollouts
from applications.grpo.paces import (
    LEARNING_PASSES,
    PROMPT_WEIGHT,
    Paces,
    decoding_tokens,
    overlapped,
    samplers,
)
from applications.grpo.rollout import Order, Outcome, Roller
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms import nodes
from mlxcluster.arrays import Arrays, Params, capacity
from mlxcluster.collectives import Group
from mlxcluster.lm.sampling import Sampled

PHASES = "sampling", "learning"
# What a rank has sampled of an order: its index, the first row, the rows, and their scores if
# those are all of its rows.
Part = tuple[int, int, list[Sampled], Any]


class Crew:
    def __init__(self, group: Group, xp: Arrays, roller: Roller, settings: GrpoSettings) -> None:
        self.group, self._xp, self._roller, self._settings = group, xp, roller, settings
        balances = settings.balance and group.size > 1
        guesses = [1 / x for x in nodes.speeds(group, xp)] if balances else [1.0] * group.size
        self._paces = {phase: Paces(guesses, learns=balances) for phase in PHASES}
        self._untold: dict[str, float] = {}  # This rank's newest paces.
        self._untold_guess: float | None = None
        self._lengths = [roller.max_tokens]  # Of the last completions.
        self._ready: dict[int, list[Outcome]] = {}  # By step.
        self._under_way: tuple[list[Order], list[Part], int] | None = None

    def step(
        self, params: Params, step: int, orders_of: Callable[[int], list[Order]]
    ) -> tuple[list[Rollouts], list[Outcome]]:
        """What this rank is to learn from, and all the step's groups."""
        settings = self._settings
        if self._under_way:
            for outcome in self._settle(*self._under_way):
                self._ready.setdefault(outcome.order.step, []).append(outcome)
            self._under_way = None
        outcomes = self._ready.pop(step, None) or self.roll_out(params, orders_of(step), step)
        for attempt in range(1, settings.resample_tied + 1):
            if tied := [i for i, outcome in enumerate(outcomes) if outcome.is_tied]:
                orders = [outcomes[i].order._replace(attempt=attempt) for i in tied]
                for i, outcome in zip(tied, self.roll_out(params, orders, step), strict=True):
                    outcomes[i] = outcome

        groups = [outcome.rollouts(settings.mask_truncated) for outcome in outcomes]
        groups = [group for group in groups if group.completions]
        to_learn = [self._learning_work(group) for group in groups]
        ahead = range(step + 1, step + settings.rollout_lag + 1)
        later = [order for s in ahead if s not in self._ready for order in orders_of(s)]
        paces = self._learning_paces()
        if later:
            sampling, learning = overlapped(
                self._sampling_work(later), to_learn, self._samplers(), paces
            )
            spare_s = waits(sampling, learning)
            self._under_way = later, self._sample(params, later, sampling.hands, spare_s), step
        else:
            learning = deal(to_learn, list(map(Worker, paces)))
            spare_s = waits(learning)
        mine = self._take("learning", learning.hands, to_learn, spare_s)
        return [groups[piece.group].part(piece.rows) for piece in mine], outcomes

    def roll_out(self, params: Params, orders: list[Order], step: int) -> list[Outcome]:
        sampling = deal(self._sampling_work(orders), self._samplers())
        parts = self._sample(params, orders, sampling.hands, waits(sampling))
        return self._settle(orders, parts, step)

    def learned(self, batch: Sequence[Rollouts], seconds: float) -> None:
        if tokens := sum(prompt + sum(rows) for prompt, rows in map(self._learning_work, batch)):
            self._untold["learning"] = seconds / tokens

    def _take(
        self,
        phase: str,
        hands: list[list[Piece]],
        work: Sequence[Work],
        spare_s: list[float],
        start_tokens: float = 0,
    ) -> list[Piece]:
        """This rank's hand. If it has long had none, it times its hardware."""
        mine = self._paces[phase].with_trials(hands, work, spare_s, start_tokens)[self.group.rank]
        if self._paces[phase].wants_guess(self.group.rank) and not self._untold_guess:
            self._untold_guess = 1 / capacity.sustained_flops(self._xp)
        return mine

    def _sample(
        self, params: Params, orders: list[Order], hands: list[list[Piece]], spare_s: list[float]
    ) -> list[Part]:
        start_tokens = decoding_tokens(max(self._lengths))
        mine = self._take("sampling", hands, self._sampling_work(orders), spare_s, start_tokens)
        began = time.perf_counter()
        found = self._roller.sample(params, [(orders[i], rows) for i, rows in mine])
        parts: list[Part] = []
        for (i, rows), sampled in zip(mine, found, strict=True):
            is_whole = len(rows) == orders[i].rows
            scores = self._roller.score(orders[i], sampled) if is_whole else None
            parts.append((i, rows.start, sampled, scores))
        if lengths := [len(row.tokens) for sampled in found for row in sampled]:
            tokens = sum(len(orders[i].prompt.tokens) for i, _ in mine) + sum(lengths)
            tokens += decoding_tokens(max(lengths))
            self._untold["sampling"] = (time.perf_counter() - began) / tokens
        return parts

    def _settle(self, orders: list[Order], mine: list[Part], step: int) -> list[Outcome]:
        """Everyone's parts, joined. A reward sees a whole group, on the rank of its first row."""
        rows: list[dict[int, Sampled]] = [{} for _ in orders]
        ranks: list[dict[int, int]] = [{} for _ in orders]
        scores: dict[int, Any] = {}
        told = self.group.gather_json([mine, self._untold, self._untold_guess])
        for rank, (parts, paces, guess) in enumerate(told):
            for phase, pace in paces.items():
                self._paces[phase].observe(rank, pace)
            for phase in PHASES if guess else ():
                self._paces[phase].reconsider(rank, guess)
            for i, first, sampled, their_scores in parts:
                rows[i].update(enumerate((Sampled(*row) for row in sampled), first))
                ranks[i].update(enumerate([rank] * len(sampled), first))
                scores |= {} if their_scores is None else {i: their_scores}
        self._untold, self._untold_guess = {}, None
        groups = [[each[g] for g in range(len(each))] for each in rows]
        if split := [i for i in range(len(orders)) if i not in scores]:
            own = [i for i in split if ranks[i][0] == self.group.rank]
            late = [(i, self._roller.score(orders[i], groups[i])) for i in own]
            scores.update(pair for theirs in self.group.gather_json(late) for pair in theirs)
        self._lengths = [len(row.tokens) for group in groups for row in group]
        outcomes = [
            self._roller.outcome(x, groups[i], scores[i], step) for i, x in enumerate(orders)
        ]
        for outcome, by_row in zip(outcomes, ranks, strict=True) if self.group.size > 1 else ():
            for g, line in enumerate(outcome.lines):
                line["rank"] = by_row[g]
        return outcomes

    def _samplers(self) -> list[Worker]:
        return samplers(self._paces["sampling"].now(), max(self._lengths))

    def _learning_paces(self) -> list[float]:
        """In the same unit as the samplers', since with a lag one is weighed against the other."""
        if self._paces["learning"].is_measured:
            return self._paces["learning"].now()
        return [LEARNING_PASSES * pace for pace in self._paces["sampling"].now()]

    def _sampling_work(self, orders: Sequence[Order]) -> list[Work]:
        usual = statistics.fmean(self._lengths)
        return [Work(len(order.prompt.tokens), [usual] * order.rows) for order in orders]

    def _learning_work(self, group: Rollouts) -> Work:
        if self._settings.kl_beta or any(group.advantages):
            return Work(PROMPT_WEIGHT * len(group.prompt), [*map(len, group.completions)])
        return Work(0, [0] * len(group.completions))
