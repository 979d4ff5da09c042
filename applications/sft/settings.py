"""The settings of `mlxcluster train --algo sft`."""

from dataclasses import dataclass
from typing import Literal

from applications.inputs import AnswerSettings
from mlxcluster.errors import InputError
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class SftSettings(AnswerSettings):
    """SFT."""

    batch_size: int = setting(
        8, "Examples in a step, over all ranks together.", at_least=1, at_most=65536
    )
    train_on: Literal["last", "assistant", "all"] | None = setting(
        None,
        "The last assistant turn, every one, or every token. By default every assistant turn "
        "that the data does not set apart as the prompt.",
    )
    drop_reasoning: bool = setting(False, "Train on the answers without their reasoning.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_on == "all" and (self.max_tokens or self.max_prompt_tokens):
            raise InputError(
                "--train-on all takes a chat as a whole, with no prompt or answer to cut. Drop "
                "--max-tokens and --max-prompt-tokens."
            )
