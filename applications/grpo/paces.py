"""How fast each rank samples and learns, and from that who does what.

Work is counted in tokens that pass through the model. The weights below are rough. That does
little harm, since a rank's pace is measured anew on the very share that it was given.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from applications.grpo.dealing import MARGIN, Deal, Piece, Work, Worker, deal

# A decoding step reads all the weights, however few rows it has.
DECODING_STEP_TOKENS = 16
# Learning from a token takes about this many times as long as sampling's reading of it.
LEARNING_PASSES = 3
# In learning, a prompt's token costs less than a completion's, since it needs no logits.
PROMPT_WEIGHT = 0.75
STEPS_JUDGED = 3
# An idle rank times its hardware again after this many deals, then four times that.
FIRST_PATIENCE = 8


class Paces:
    """The seconds that a token takes on each rank, in one phase. All ranks are told the same.

    An idle rank is not measured, so a poor pace would stick to it. Its hardware's speed is a second
    opinion. That is asked after its first measurement, which includes whatever is done only once,
    and then ever more rarely. If by that opinion a row would hold up nobody, the rank is tried.
    """

    def __init__(self, guesses: Sequence[float], *, learns: bool) -> None:
        """Only the ratios of the guesses count."""
        self._guesses, self._learns = guesses, learns
        self._seen: list[deque[float]] = [deque(maxlen=STEPS_JUDGED) for _ in guesses]
        self._idle, self._patience = [0] * len(guesses), [FIRST_PATIENCE] * len(guesses)
        self._opinions = dict(enumerate(guesses))  # Those that no measurement has answered.

    def observe(self, rank: int, pace: float | None) -> None:
        if pace and self._learns:
            if self._seen[rank]:
                self._opinions.pop(rank, None)
            self._seen[rank].append(pace)
            if len(self._seen[rank]) == STEPS_JUDGED:
                self._patience[rank] = FIRST_PATIENCE

    def wants_guess(self, rank: int) -> bool:
        return self._learns and self._idle[rank] >= self._patience[rank]

    def reconsider(self, rank: int, guess: float) -> None:
        """With a new guess, in the unit of the first ones."""
        if self._idle[rank]:
            self._idle[rank], self._patience[rank] = 0, 4 * self._patience[rank]
            self._opinions[rank] = guess

    @property
    def is_measured(self) -> bool:
        """Until then, paces compare ranks but are not in seconds."""
        return any(self._seen)

    def now(self) -> list[float]:
        known = self._known()
        scale = statistics.median(self._scales(known) or [1])
        return [known.get(rank, guess * scale) for rank, guess in enumerate(self._guesses)]

    def with_trials(
        self,
        hands: list[list[Piece]],
        groups: Sequence[Work],
        spare_s: Sequence[float],
        start_tokens: float = 0,
    ) -> list[list[Piece]]:
        """`spare_s` is how long each rank would wait, and `start_tokens` what any hand costs."""

        def is_work(piece: Piece) -> bool:
            return any(groups[piece.group].rows)  # A tied group is none, and measures nothing.

        hopes = self._hopes()
        for rank, hand in enumerate(hands):
            self._idle[rank] = 0 if any(map(is_work, hand)) else self._idle[rank] + 1
            if not self._idle[rank] or rank not in hopes:
                continue
            long = [(other, x) for other in hands for x in other if is_work(x) and len(x.rows) > 1]
            if long:
                donor, piece = long[-1]
                prompt, rows = groups[piece.group]
                if hopes[rank] * (start_tokens + prompt + rows[piece.rows[-1]]) < spare_s[rank]:
                    donor[donor.index(piece)] = Piece(piece.group, piece.rows[:-1])
                    hand.append(Piece(piece.group, piece.rows[-1:]))
                    self._seen[rank].clear()
                    del self._opinions[rank]
        return hands

    def _hopes(self) -> dict[int, float]:
        """Paces better than those seen, if ranks used their hardware as well as the best does."""
        known = self._known()
        scale = min(self._scales(known), default=math.inf)
        hopes = {rank: guess * scale for rank, guess in self._opinions.items()}
        return {rank: x for rank, x in hopes.items() if x < known.get(rank, math.inf)}

    def _known(self) -> dict[int, float]:
        return {rank: statistics.median_low(seen) for rank, seen in enumerate(self._seen) if seen}

    def _scales(self, known: dict[int, float]) -> list[float]:
        """From a guess to a pace, for each rank that has been measured."""
        return [pace / self._guesses[rank] for rank, pace in known.items()]


def decoding_tokens(longest_tokens: int) -> int:
    """What a sampler's hand costs beside its prompts and rows."""
    return DECODING_STEP_TOKENS * longest_tokens


def samplers(paces: Sequence[float], longest_tokens: int) -> list[Worker]:
    return [Worker(pace, pace * decoding_tokens(longest_tokens)) for pace in paces]


def overlapped(
    to_sample: Sequence[Work],
    to_learn: Sequence[Work],
    sampling: Sequence[Worker],
    learning_paces: Sequence[float],
) -> tuple[Deal, Deal]:
    """Both phases with no meeting between them. Each further sampler has to decode every step,
    so it can be best that only some sample: those that are the best at it for their learning."""
    order = sorted(range(len(sampling)), key=lambda r: sampling[r].pace / learning_paces[r])

    def with_samplers(count: int) -> tuple[Deal, Deal]:
        chosen = [x if r in order[:count] else Worker(math.inf) for r, x in enumerate(sampling)]
        sampled = deal(to_sample, chosen)
        return sampled, deal(to_learn, list(map(Worker, learning_paces, sampled.ends_s)))

    def seconds(deals: tuple[Deal, Deal]) -> float:
        return max(each.seconds for each in deals)

    options = [*map(with_samplers, range(1, len(order) + 1))]
    best, with_all = min(options, key=seconds), options[-1]
    return best if seconds(best) < (1 - MARGIN) * seconds(with_all) else with_all
