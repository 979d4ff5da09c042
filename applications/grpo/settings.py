"""The settings of `mlxcluster train --algo grpo`."""

from dataclasses import dataclass
from typing import Literal

from applications.inputs import TextSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(TextSettings):
    """GRPO."""

    reward: tuple[str, ...] = setting(
        (),
        "length, rouge_l, meteor, bleu, exact_match, correct, format or file.py:function. "
        "Repeat it for several; they replace the task's.",
        metavar="NAME[:WEIGHT]",
    )
    target_tokens: int = setting(64, "The length that the length reward aims at.", at_least=1)
    prompts_per_step: int = setting(
        2, "Prompts in a step, over all ranks together.", at_least=1, at_most=65536
    )
    group_size: int = setting(8, "Completions sampled for each prompt.", at_least=2, at_most=4096)
    temperature: float = setting(1.0, "Divides the logits, to sample and to score.", at_least=0.01)
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens that add up to this.", above=0, at_most=1
    )
    loss: Literal["dapo", "grpo", "dr_grpo"] = setting(
        "dapo", "Average over all tokens; over each completion first; or divide by --max-tokens."
    )
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    kl_beta: float = setting(
        0.0, "Weight of the KL penalty toward the policy at step 0.", at_least=0
    )
    updates_per_batch: int = setting(1, "Optimizer updates on each step's completions.", at_least=1)
    mask_truncated: bool = setting(False, "Do not train on completions that hit --max-tokens.")
    micro_batch: int = setting(
        8, "Completions in one backward pass. It bounds memory and changes no result.", at_least=1
    )
