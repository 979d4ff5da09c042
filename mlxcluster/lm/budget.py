"""How much a ring of stages takes on at once: by the estimate, or by running out despite it."""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mlxcluster.errors import OutOfMemory, is_out_of_memory
from mlxcluster.lm.datum import PACKED_TOKENS, PACKED_TOKENS_IN_ONE_PASS
from mlxcluster.lm.footprint import Demand, StageFootprint
from mlxcluster.lm.passes import held_at

log = logging.getLogger(__name__)

T = TypeVar("T")

# Sampling keeps no activations, so it takes this many times a micro-batch's rows at once.
SAMPLING_ROWS_PER_MICRO_BATCH = 4


class Room(NamedTuple):
    footprint: StageFootprint
    free_bytes: float  # Beside the process, the weights and the optimizer.


class Schedule(NamedTuple):
    """How a step's backward passes are pipelined."""

    micro_batches: int = 1  # At least so many, to fill the pipeline.
    in_flight: int = 1


class Batching(NamedTuple):
    rows: int = 1
    recomputes: bool = False
    in_flight: int = 1


class Budget:
    def __init__(
        self, demand: Demand, rooms: Sequence[Room], schedule: Schedule, who: str = "this rank"
    ) -> None:
        self._demand, self._rooms, self._schedule, self._who = demand, rooms, schedule, who
        self._most = {
            "learning": demand.micro_batch,
            "scoring": demand.micro_batch,
            "sampling": SAMPLING_ROWS_PER_MICRO_BATCH * demand.micro_batch,
        }
        self._granted = dict(self._most)
        self._always_recomputes = bool(demand.tuning and demand.tuning.grad_checkpoint)
        self._recomputes = self._has_told = False
        # The most in a micro-batch of rows that share no prefix.
        in_one_pass = any(room.footprint.in_one_pass for room in rooms)  # A spare rank has none.
        in_one_pass = in_one_pass and not self._always_recomputes
        self.packed_tokens = PACKED_TOKENS_IN_ONE_PASS if in_one_pass else PACKED_TOKENS

    def to_learn(
        self, prompt_tokens: int, groups: Sequence[Sequence[int]], most_rows: int | None = None
    ) -> Batching:
        """For groups of rows of these lengths."""
        most = self._most_rows(most_rows or max(map(len, groups)), sum(map(len, groups)))
        found = self._batching(prompt_tokens, most, max(map(max, groups)))
        self._granted["learning"], self._recomputes, _ = found
        if (
            found != (most, self._always_recomputes, self._schedule.in_flight)
            and not self._has_told
        ):
            self._has_told = True
            how = ", and recomputes blocks" * found.recomputes
            log.info(f"To fit its memory, {self._who} uses a micro-batch of {found.rows}{how}.")
        return found

    def to_sample(self, prompt_tokens: int, max_tokens: int, wanted_rows: int) -> tuple[int, int]:
        """The most prompts and rows in a batch."""

        def cost(place: int, rows: int) -> float:
            return self._rooms[place].footprint.sampling(
                self._prompts(rows), prompt_tokens, rows, max_tokens, len(self._rooms)
            )

        rows = self._fitting(cost, min(self._most["sampling"], wanted_rows))
        self._granted["sampling"] = rows
        return self._prompts(rows), rows

    def to_score(self, prompt_tokens: int, length: int) -> int:
        """The most completions of one prompt in a forward pass."""

        def cost(place: int, rows: int) -> float:
            return self._rooms[place].footprint.scoring(prompt_tokens, rows, length)

        rows = self._fitting(cost, min(self._most["scoring"], self._demand.rows))
        self._granted["scoring"] = rows
        return rows

    def peak_bytes(self, place: int, share: float = 1.0) -> float:
        """The most that batches will take on one stage, given this share of a step."""
        demand, stage, peaks = self._demand, self._rooms[place].footprint, [0.0]
        prompt, length = demand.prompt_tokens, demand.row_tokens
        total = math.ceil(demand.prompts * demand.rows * share)
        if demand.samples:
            prompts, rows = self.to_sample(prompt, length, total)
            prompts = min(prompts, demand.prompts)
            peaks.append(stage.sampling(prompts, prompt, rows, length, len(self._rooms)))
        if demand.only_scores:
            peaks.append(stage.scoring(prompt, self.to_score(prompt, length), length))
        if demand.tuning:
            most = demand.rows if prompt else max(1, self.packed_tokens // length)
            rows, recomputes, in_flight = self._batching(
                prompt, self._most_rows(most, total), length
            )
            in_flight = min(in_flight, math.ceil(total / rows))
            peaks.append(self._learning(prompt, length, recomputes, in_flight, place, rows))
        return max(peaks)

    def shrinking(self, phase: str, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that asks for its size, again and on less for as long as memory runs out.

        Not in a ring of several ranks, where the failed work's passes would still be under way.
        """
        while True:
            try:
                return work(*arguments)
            except Exception as error:
                if not is_out_of_memory(error) or len(self._rooms) > 1:
                    raise
            gc.collect()  # Here, where the error no longer holds the failed pass's arrays.
            self._shrink(phase)

    def _shrink(self, phase: str) -> None:
        least = self._demand.least_rows
        if self._granted[phase] > least:
            self._most[phase] = max(self._granted[phase] // 2, least)
            remedy = f"takes {self._most[phase]} sequences at a time"
        elif phase == "learning" and not self._recomputes:
            self._always_recomputes, remedy = True, "recomputes blocks"
        else:
            raise OutOfMemory(
                f"{self._who} ran out of memory while {phase} on a single sequence. Lower "
                "--max-prompt-tokens or --max-tokens, or pass --quantize 4 or --dtype bf16."
            )
        log.warning(f"{self._who} ran out of memory while {phase}. From now on it {remedy}.")

    def _prompts(self, rows: int) -> int:
        return min(rows, self._demand.micro_batch)

    def _most_rows(self, in_a_group: int, total: int) -> int:
        to_fill = math.ceil(total / self._schedule.micro_batches)
        return max(min(self._most["learning"], in_a_group, to_fill), self._demand.least_rows)

    def _batching(self, prompt: int, most: int, length: int) -> Batching:
        """Fewer rows cost least. Next blocks are recomputed, and last the pipeline is thinned."""
        fullest = self._schedule.in_flight
        ways = [(self._always_recomputes, fullest), *((True, n) for n in range(fullest, 0, -1))]
        for recomputes, in_flight in ways:
            cost = partial(self._learning, prompt, length, recomputes, in_flight)
            if self._fits(cost, self._demand.least_rows):
                break
        return Batching(self._fitting(cost, most), recomputes, in_flight)

    def _learning(
        self, prompt: int, length: int, recomputes: bool, in_flight: int, place: int, rows: int
    ) -> float:
        stage = self._rooms[place].footprint
        return stage.learning(prompt, rows, length, recomputes, held_at(place, in_flight))

    def _fitting(self, cost: Callable[[int, int], float], most: int) -> int:
        """The fewest are always tried, since the estimate may be too high."""
        least = self._demand.least_rows
        return next((rows for rows in range(most, least, -1) if self._fits(cost, rows)), least)

    def _fits(self, cost: Callable[[int, int], float], rows: int) -> bool:
        """`cost` is of a stage's place in the ring, and of the rows."""
        return all(cost(place, rows) <= room.free_bytes for place, room in enumerate(self._rooms))
