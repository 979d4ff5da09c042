"""The settings of `mlxcluster train --algo sft`."""

from dataclasses import dataclass
from typing import Literal

from applications.inputs import TextSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class SftSettings(TextSettings):
    """SFT."""

    batch_size: int = setting(
        8, "Examples in a step, over all ranks together.", at_least=1, at_most=65536
    )
    train_on: Literal["last", "assistant", "all"] | None = setting(
        None,
        "The last assistant turn, every one, or every token. By default every assistant turn "
        "that the data does not set apart as the prompt.",
    )
    max_tokens: int | None = setting(
        None, "Cut answers at this length. By default they are whole.", at_least=1
    )
    drop_reasoning: bool = setting(False, "Train on the answers without their reasoning.")
