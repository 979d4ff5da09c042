"""How much one rank takes on at once: by an estimate, and by running out in spite of it."""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil

from mlxcluster.errors import OutOfMemory, is_out_of_memory
from mlxcluster.lm import LanguageModel
from mlxcluster.lm.footprint import Footprint
from mlxcluster.training.memory_limit import over_the_limit

log = logging.getLogger(__name__)

T = TypeVar("T")

# Sampling keeps no activations, so it takes this many times a micro-batch's rows at once.
SAMPLING_ROWS_PER_MICRO_BATCH = 4


class Memory:
    def __init__(self, model: LanguageModel, footprint: Footprint, micro_batch: int) -> None:
        self._model, self._footprint, self._who = model, footprint, "this rank"
        # On a CPU the libraries take the same memory as the arrays.
        is_cpu = model.xp.device == "cpu"
        loaded = psutil.Process().memory_info().rss if is_cpu else footprint.weights
        self.held_bytes, self._room_bytes = loaded + footprint.training, math.inf
        self._micro_batch = micro_batch
        self._most = {
            "learning": micro_batch,
            "sampling": SAMPLING_ROWS_PER_MICRO_BATCH * micro_batch,
        }
        self._granted = dict(self._most)
        self._always_recomputes = model.recomputes
        self._has_told = False

    def limit(self, who: str, own_bytes: float, allowed_bytes: float) -> None:
        if self.held_bytes > allowed_bytes:
            raise over_the_limit(who, self.held_bytes)
        self._who, self._room_bytes = who, min(own_bytes, allowed_bytes) - self.held_bytes
        self._room_bytes -= self._model.predictor.copy_for_kernels(self._room_bytes / 2)

    def to_learn(self, prompt_tokens: int, lengths: Sequence[int]) -> int:
        """The micro-batch for a group. If not one row fits, blocks are recomputed."""
        most = min(self._most["learning"], len(lengths))

        def cost(rows: int) -> float:
            recomputes = self._model.recomputes
            return self._footprint.learning(prompt_tokens, rows, max(lengths), recomputes)

        self._model.recomputes = self._always_recomputes
        if cost(1) > self._room_bytes:
            self._model.recomputes = True
        rows = self._granted["learning"] = self._fitting(cost, most)
        is_lower = rows < most or self._model.recomputes != self._always_recomputes
        if is_lower and not self._has_told:
            self._has_told = True
            how = ", and recomputes blocks" * self._model.recomputes
            log.info(f"To fit its memory, {self._who} uses a micro-batch of {rows}{how}.")
        return rows

    def to_sample(self, prompt_tokens: int, max_tokens: int, wanted_rows: int) -> tuple[int, int]:
        """The most prompts and rows in a batch."""

        def prompts(rows: int) -> int:
            return min(rows, self._micro_batch)

        def cost(rows: int) -> float:
            return self._footprint.sampling(prompts(rows), prompt_tokens, rows, max_tokens)

        rows = self._granted["sampling"] = self._fitting(
            cost, min(self._most["sampling"], wanted_rows)
        )
        return prompts(rows), rows

    def shrinking(self, phase: str, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that asks for its size, again and on less for as long as memory runs out."""
        while True:
            try:
                return work(*arguments)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # Here, where the error no longer holds the failed pass's arrays.
            self._shrink(phase)

    def _shrink(self, phase: str) -> None:
        if self._granted[phase] > 1:
            self._most[phase] = self._granted[phase] // 2
            remedy = f"takes {self._most[phase]} completions at a time"
        elif phase == "learning" and not self._model.recomputes:
            self._always_recomputes, remedy = True, "recomputes blocks"
        else:
            raise OutOfMemory(
                f"{self._who} ran out of memory while {phase} on a single completion. Lower "
                "--max-prompt-tokens, --max-tokens or --lora-layers, or pass --dtype bf16."
            )
        log.warning(f"{self._who} ran out of memory while {phase}. From now on it {remedy}.")

    def _fitting(self, cost: Callable[[int], float], most: int) -> int:
        """One is always tried, since the estimate may be too high."""
        return next((rows for rows in range(most, 1, -1) if cost(rows) <= self._room_bytes), 1)
