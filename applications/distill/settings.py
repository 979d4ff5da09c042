"""The settings of `mlxcluster train --algo distill`."""

from dataclasses import dataclass
from typing import Literal

from applications.inputs import TextSettings
from mlxcluster.algorithms.scorer import may_be_apart
from mlxcluster.errors import InputError
from mlxcluster.lm.footprint import ANYWHERE, BESIDE
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class DistillSettings(TextSettings):
    """Distillation."""

    teacher: str | None = setting(
        None,
        "The model to learn from, named as --model is. It needs the student's vocabulary.",
        metavar="NAME",
    )
    teacher_quantize: Literal["4", "8", "none"] | None = setting(
        None, "As --quantize, for the teacher. Neither applies to the other model."
    )
    teacher_on: str = setting(
        ANYWHERE,
        "Ranks or hosts that hold the teacher and not the student, such as studio or 2,3. beside "
        "puts it wherever the student is. auto does so if both fit on every rank.",
        metavar="auto|beside|NODES",
    )
    prompts_per_step: int = setting(
        4, "Prompts in a step, over all ranks together.", at_least=1, at_most=65536
    )
    group_size: int = setting(4, "Completions sampled for each prompt.", at_least=1, at_most=4096)
    temperature: float = setting(
        1.0, "Divides both models' logits, to sample and to score.", at_least=0.01
    )
    micro_batch: int = setting(
        8,
        "The most completions in one pass of either model. A rank takes fewer if its memory needs "
        "that. It changes no result.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_segments:
            raise InputError(self.cannot_split)
        names = [name.strip() for name in self.teacher_on.split(",")]
        if not all(names):
            raise InputError(
                f"--teacher-on must be auto, beside, or ranks or hosts, not {self.teacher_on!r}."
            )
        object.__setattr__(self, "teacher_on", ",".join(names))
        if self.teacher_on not in (ANYWHERE, BESIDE) and not may_be_apart(self):
            raise InputError(
                "--teacher-on with nodes needs --parallel auto, dp or pipeline, and no "
                "--staleness-bound. Pass one of those, or --teacher-on beside."
            )
