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

from applications.grpo.dealing import Deal, Piece, Work, Worker, deal
from applications.grpo.objective import Rollouts
from applications.grpo.paces import (
    DECODING_STEP_TOKENS,
    LEARNING_PASSES,
    PROMPT_WEIGHT,
    Dealer,
    Paces,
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
        if later:
            mine = self._sample_ahead(params, later, step, to_learn)
        else:
            mine = self._take("learning", to_learn, lambda x: deal(to_learn, [*map(Worker, x)]))
        return [groups[piece.group].part(piece.rows) for piece in mine], outcomes

    def roll_out(self, params: Params, orders: list[Order], step: int) -> list[Outcome]:
        to_sample = self._sampling_work(orders)
        mine = self._take("sampling", to_sample, lambda x: deal(to_sample, self._samplers(x)))
        return self._settle(orders, self._sample(params, orders, mine), step)

    def learned(self, batch: Sequence[Rollouts], seconds: float) -> None:
        if tokens := sum(prompt + sum(rows) for prompt, rows in map(self._learning_work, batch)):
            self._untold["learning"] = seconds / tokens

    def _sample_ahead(
        self, params: Params, orders: list[Order], step: int, to_learn: list[Work]
    ) -> list[Piece]:
        """What that leaves this rank to learn from."""
        to_sample = self._sampling_work(orders)
        sampling, learning = (self._paces[phase].now() for phase in PHASES)

        def both(sampling_paces: list[float], learning_paces: list[float]) -> tuple[Deal, Deal]:
            if not self._paces["learning"].is_measured:  # The two must be in one unit.
                learning_paces = [LEARNING_PASSES * pace for pace in sampling]
            return overlapped(to_sample, to_learn, self._samplers(sampling_paces), learning_paces)

        mine = self._take("sampling", to_sample, lambda x: both(x, learning)[0])
        self._under_way = orders, self._sample(params, orders, mine), step
        return self._take("learning", to_learn, lambda x: both(sampling, x)[1])

    def _take(self, phase: str, work: Sequence[Work], dealer: Dealer) -> list[Piece]:
        """This rank's hand. If it has long had none, it times its hardware."""
        mine = self._paces[phase].hands(work, dealer)[self.group.rank]
        if self._paces[phase].wants_guess(self.group.rank) and not self._untold_guess:
            self._untold_guess = 1 / capacity.sustained_flops(self._xp)
        return mine

    def _sample(self, params: Params, orders: list[Order], mine: list[Piece]) -> list[Part]:
        began = time.perf_counter()
        found = self._roller.sample(params, [(orders[i], rows) for i, rows in mine])
        parts: list[Part] = []
        for (i, rows), sampled in zip(mine, found, strict=True):
            is_whole = len(rows) == orders[i].rows
            scores = self._roller.score(orders[i], sampled) if is_whole else None
            parts.append((i, rows.start, sampled, scores))
        if lengths := [len(row.tokens) for sampled in found for row in sampled]:
            tokens = sum(len(orders[i].prompt.tokens) for i, _ in mine) + sum(lengths)
            tokens += DECODING_STEP_TOKENS * max(lengths)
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

    def _samplers(self, paces: list[float]) -> list[Worker]:
        return samplers(paces, max(self._lengths))

    def _sampling_work(self, orders: Sequence[Order]) -> list[Work]:
        usual = statistics.fmean(self._lengths)
        return [Work(len(order.prompt.tokens), [usual] * order.rows) for order in orders]

    def _learning_work(self, group: Rollouts) -> Work:
        if self._settings.kl_beta or any(group.advantages):
            return Work(PROMPT_WEIGHT * len(group.prompt), [*map(len, group.completions)])
        return Work(0, [0] * len(group.completions))
