"""What TRL gives a reward besides the data: the run's progress, and two ways to log."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that say how far a run is. Steps count updates."""

    global_step: int = 1  # Those done so far.
    max_steps: int = 1
    epoch: float = 1.0
    num_train_epochs: int = 1


class RewardContext:
    """For one group of completions. By default the run is at its end."""

    KEYWORDS = ("trainer_state", "log_metric", "log_extra")

    def __init__(self, completions: int, trainer_state: TrainerState | None = None) -> None:
        self.trainer_state = trainer_state or TrainerState()
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: list[dict[str, Any]] = [{} for _ in range(completions)]

    def log_metric(self, name: str, value: float) -> None:
        """A NaN is left out, as in TRL."""
        if math.isfinite(value):
            self._metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        text = json.dumps(list(values), default=_plain)
        found = json.loads(text, parse_constant=str)
        if len(found) != len(self._extras):
            raise ValueError(
                f"log_extra got {len(found)} values of {column} for {len(self._extras)} completions"
            )
        for extras, value in zip(self._extras, found, strict=True):
            extras[str(column)] = value

    def logged(self) -> list[dict[str, Any]]:
        """For each completion's record: the group's `metrics` and its own `extra`, if any."""
        metrics = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        records = ({"metrics": metrics, "extra": extras} for extras in self._extras)
        return [{key: value for key, value in record.items() if value} for record in records]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
