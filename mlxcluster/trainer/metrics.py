"""What `self.log` is given, combined over batches and ranks as one process would have it."""

import math
from collections.abc import Callable
from typing import Any

from mlxcluster.collectives import Group
from mlxcluster.errors import Misuse

TRAINING, VALIDATION, BETWEEN = "training", "validation", "between"

# Each joins pairs of a value and the number of examples behind it.
_REDUCERS: dict[str, Callable[[list[list[float]]], float]] = {
    "mean": lambda pairs: sum(x * n for x, n in pairs) / sum(n for _, n in pairs),
    "sum": lambda pairs: sum(x for x, _ in pairs),
    "max": lambda pairs: max(x for x, _ in pairs),
    "min": lambda pairs: min(x for x, _ in pairs),
}
# By name: the reducer, the value so far, and its examples.
Tally = dict[str, tuple[str, float, float]]


class Metrics:
    def __init__(self) -> None:
        self.phase = BETWEEN
        self._logged: list[tuple[Any, ...]] = []
        self._latest: Tally = {}
        self._epoch: dict[str, Tally] = {TRAINING: {}, VALIDATION: {}}

    def log(
        self, name: str, value: Any, on_step: Any, on_epoch: Any, how: str, examples: int | None
    ) -> None:
        """The value is read only later, so that a GPU is not waited for in mid-step."""
        if how not in _REDUCERS:
            raise Misuse(f"reduce_fx is one of {', '.join(_REDUCERS)}, not {how!r}.")
        self._logged.append((name, value, on_step, on_epoch, how, examples))

    def has_logged(self, name: str) -> bool:
        return any(details[0] == name for details in self._logged)

    def count(self, examples: int) -> None:
        """What has just been logged stands for this many examples."""
        logged, self._logged = self._logged, []
        for name, value, on_step, on_epoch, how, batch_size in logged:
            number, weight = _number(name, value), (batch_size or examples) * bool(examples)
            is_training = self.phase == TRAINING
            for_epoch = self.phase == VALIDATION or (is_training and (on_epoch or on_step is False))
            both = is_training and for_epoch and on_step is not False
            if both or not for_epoch:
                self._latest[f"{name}_step" if both else name] = (how, number, weight)
            for key in ([name, f"{name}_epoch"] if both else [name]) if for_epoch else ():
                tally = self._epoch[self.phase]
                earlier = [list(tally[key][1:])] if key in tally else []
                tally[key] = _joined(how, [*earlier, [number, weight]])

    def take(self, group: Group, epoch_of: str | None = None) -> dict[str, float]:
        """The latest values, and those of the epoch of a phase. Every rank calls this."""
        mine, self._latest = self._latest, {}
        if epoch_of:
            mine |= self._epoch[epoch_of]
            self._epoch[epoch_of] = {}
        tallies, found = group.gather_json(mine, "log"), {}
        for name in {name: None for tally in tallies for name in tally}:
            parts = [tally[name] for tally in tallies if name in tally]
            found[name] = _joined(parts[0][0], [part[1:] for part in parts])[1]
        return found


def _joined(how: str, pairs: list[list[float]]) -> tuple[str, float, float]:
    counted = [pair for pair in pairs if pair[1]]
    return how, _REDUCERS[how](counted) if counted else math.nan, sum(n for _, n in counted)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise Misuse(f"self.log({name!r}, ...) takes one number, not {value!r:.80}.") from None
