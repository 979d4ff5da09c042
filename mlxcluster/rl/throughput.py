"""Estimates of how fast each rank samples and learns, for load balancing.

Work is counted in tokens that pass through the model. The weights below are rough, which does
little harm: a rank's throughput is measured again on the very work that it was assigned.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from mlxcluster.rl.balancing import MARGIN, Assignment, Piece, Speed, Work, assign

# A decoding step reads all the weights, however few rows it has.
DECODING_STEP_TOKENS = 16
# Learning from a token takes about this many times as long as its prefill.
LEARNING_PASSES = 3
# In learning, a prompt's token costs less than a completion's, since it needs no logits.
PROMPT_WEIGHT = 0.75
STEPS_JUDGED = 3
# An idle rank benchmarks its hardware again after this many assignments, then four times as many.
FIRST_PATIENCE = 8


class Throughput:
    """Each rank's seconds per token, in one phase. All ranks hold the same estimates.

    An idle rank is not measured, so one bad measurement would keep it idle for good. A benchmark
    of its hardware is a second estimate. That is consulted after its first measurement, which
    includes warm-up, and then with exponential backoff. If the benchmark says that the rank could
    do one row without delaying the step, it gets one as a trial.
    """

    def __init__(self, benchmarks: Sequence[float], *, adapts: bool) -> None:
        """A benchmark is a time, in any unit: only their ratios count."""
        self._benchmarks, self._adapts = benchmarks, adapts
        self._measured: list[deque[float]] = [deque(maxlen=STEPS_JUDGED) for _ in benchmarks]
        self._idle, self._patience = [0] * len(benchmarks), [FIRST_PATIENCE] * len(benchmarks)
        self._untried = dict(enumerate(benchmarks))  # Those that no measurement has checked yet.

    def observe(self, rank: int, token_s: float | None) -> None:
        if token_s and self._adapts:
            if self._measured[rank]:
                self._untried.pop(rank, None)
            self._measured[rank].append(token_s)
            if len(self._measured[rank]) == STEPS_JUDGED:
                self._patience[rank] = FIRST_PATIENCE

    def wants_benchmark(self, rank: int) -> bool:
        return self._adapts and self._idle[rank] >= self._patience[rank]

    def observe_benchmark(self, rank: int, benchmark: float) -> None:
        """In the unit of the first ones."""
        if self._idle[rank]:
            self._idle[rank], self._patience[rank] = 0, 4 * self._patience[rank]
            self._untried[rank] = benchmark

    @property
    def is_measured(self) -> bool:
        """Until then, the estimates compare ranks but are not in seconds."""
        return any(self._measured)

    def token_seconds(self) -> list[float]:
        known = self._known()
        scale = statistics.median(self._scales(known) or [1])
        return [known.get(rank, x * scale) for rank, x in enumerate(self._benchmarks)]

    def with_trials(
        self,
        by_rank: list[list[Piece]],
        groups: Sequence[Work],
        idle_s: Sequence[float],
        start_tokens: float = 0,
    ) -> list[list[Piece]]:
        """Move a row to each idle rank that is due a trial. `start_tokens` is its fixed cost."""

        def is_work(piece: Piece) -> bool:
            return any(groups[piece.group].rows)  # A tied group is none, and measures nothing.

        optimistic = self._optimistic()
        for rank, own in enumerate(by_rank):
            self._idle[rank] = 0 if any(map(is_work, own)) else self._idle[rank] + 1
            if not self._idle[rank] or rank not in optimistic:
                continue
            long = [(its, x) for its in by_rank for x in its if is_work(x) and len(x.rows) > 1]
            if not long:
                continue
            donor, piece = long[-1]
            prompt, rows = groups[piece.group]
            if optimistic[rank] * (start_tokens + prompt + rows[piece.rows[-1]]) < idle_s[rank]:
                donor[donor.index(piece)] = Piece(piece.group, piece.rows[:-1])
                own.append(Piece(piece.group, piece.rows[-1:]))
                self._measured[rank].clear()
                del self._untried[rank]
        return by_rank

    def _optimistic(self) -> dict[int, float]:
        """Estimates that beat the measured, if ranks used their hardware as well as the best."""
        known = self._known()
        scale = min(self._scales(known), default=math.inf)
        estimates = {rank: benchmark * scale for rank, benchmark in self._untried.items()}
        return {rank: x for rank, x in estimates.items() if x < known.get(rank, math.inf)}

    def _known(self) -> dict[int, float]:
        return {rank: statistics.median_low(xs) for rank, xs in enumerate(self._measured) if xs}

    def _scales(self, known: dict[int, float]) -> list[float]:
        """From a benchmark to seconds per token, for each rank that has been measured."""
        return [token_s / self._benchmarks[rank] for rank, token_s in known.items()]


def decoding_tokens(longest_tokens: int) -> int:
    """The fixed cost of decoding a batch, beside that of its prompts and rows."""
    return DECODING_STEP_TOKENS * longest_tokens


def sampling_speeds(token_seconds: Sequence[float], longest_tokens: int) -> list[Speed]:
    return [Speed(token_s, token_s * decoding_tokens(longest_tokens)) for token_s in token_seconds]


def overlapped(
    to_sample: Sequence[Work],
    to_learn: Sequence[Work],
    sampling: Sequence[Speed],
    learning_token_s: Sequence[float],
) -> tuple[Assignment, Assignment]:
    """Assign both phases, with no barrier between them.

    Each rank that samples pays the fixed cost of decoding, so it can be best that only some do:
    those that sample fastest relative to how fast they learn.
    """
    ranks = sorted(range(len(sampling)), key=lambda r: sampling[r].token_s / learning_token_s[r])

    def with_samplers(count: int) -> tuple[Assignment, Assignment]:
        chosen = [x if r in ranks[:count] else Speed(math.inf) for r, x in enumerate(sampling)]
        sampled = assign(to_sample, chosen)
        return sampled, assign(to_learn, list(map(Speed, learning_token_s, sampled.ends_s)))

    def seconds(assignments: tuple[Assignment, Assignment]) -> float:
        return max(each.seconds for each in assignments)

    options = [*map(with_samplers, range(1, len(ranks) + 1))]
    best, with_all = min(options, key=seconds), options[-1]
    return best if seconds(best) < (1 - MARGIN) * seconds(with_all) else with_all
