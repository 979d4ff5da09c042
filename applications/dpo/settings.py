"""The settings of `mlxcluster train --algo dpo`."""

from dataclasses import dataclass
from typing import Literal

from applications.common import redeclare
from applications.inputs import AnswerSettings
from mlxcluster.data.rows import fold
from mlxcluster.errors import InputError
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class DpoSettings(AnswerSettings):
    """DPO."""

    batch_size: int = setting(
        8, "Pairs in a step, over all ranks together.", at_least=1, at_most=65536
    )
    loss: Literal["sigmoid", "ipo", "orpo"] = setting(
        "sigmoid", "DPO's own, IPO's, or ORPO's, which needs no reference and includes SFT."
    )
    beta: float = setting(
        0.1,
        "A higher one keeps the model nearer its reference. For orpo, the weight of the odds "
        "ratio.",
        above=0,
    )
    lr: float | None = redeclare(
        "lr", None, "Peak learning rate. By default 1e-5 with LoRA and 1e-6 for all weights."
    )
    chosen_column: str = setting("chosen", "The column of better answers.", metavar="NAME")
    rejected_column: str = setting("rejected", "The column of worse answers.", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_segments:
            raise InputError(self.cannot_split)
        if self.completion_column or self.text_column:
            raise InputError(
                "dpo takes no --completion-column or --text-column. Name the two answers with "
                "--chosen-column and --rejected-column."
            )
        if fold(self.chosen_column) == fold(self.rejected_column):
            raise InputError("--chosen-column and --rejected-column must name two columns.")
        if self.data_rules == 1:
            raise InputError("--data-rules 1 has no pairs. Drop it.")

    @property
    def has_reference(self) -> bool:
        return self.loss != "orpo"
