"""Stops a run whose reward returns None for every row, which only calling it can reveal."""

from collections import Counter
from collections.abc import Sequence

from applications.grpo.settings import GrpoSettings
from evaluation.rewards import RewardError
from mlxcluster.training.application import Record

# The run stops after this many prompts with no reward at all.
PATIENCE_PROMPTS = 64


class Coverage:
    """A reward may be meant for rare rows, so if others do apply, it is given a whole epoch."""

    def __init__(self, settings: GrpoSettings, rows: int) -> None:
        self._rows = rows
        in_run = (settings.steps or 0) * settings.prompts_per_step or (settings.epochs or 1) * rows
        self._patience = min(PATIENCE_PROMPTS, rows, in_run)
        self._asked: Counter[str] = Counter()
        self._applied: set[str] = set()

    def note(self, groups: Sequence[Sequence[Record]]) -> None:
        for line in (line for group in groups for line in group):
            self._applied.update(name for name, x in line["rewards"].items() if x is not None)

    def check(self, groups: Sequence[Sequence[Record]]) -> None:
        """Count a training step's groups, and raise if a reward has never applied."""
        self.note(groups)
        self._asked.update(name for group in groups for name in group[0]["rewards"])
        for name, prompts in self._asked.items():
            enough = self._rows if self._applied else self._patience
            if name not in self._applied and prompts >= enough:
                raise RewardError(
                    f"The reward {name} applies to no row: it gave None for all {prompts} prompts "
                    "so far. Check the columns that it reads, or pass another --reward."
                )
