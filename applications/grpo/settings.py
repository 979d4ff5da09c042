"""The settings of `mlxcluster train --algo grpo`."""

from dataclasses import dataclass
from typing import Literal

from mlxcluster.data import DataSettings
from mlxcluster.lm import ModelSettings
from mlxcluster.settings import Settings, setting
from mlxcluster.training.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """Task."""

    task: Literal["summarize", "gsm8k", "custom"] | None = setting(
        None,
        "Supplies a system prompt and rewards. By default custom if a reward file is named, "
        "or else inferred from the columns.",
    )
    reward: tuple[str, ...] = setting(
        (),
        "length, rouge_l, meteor, bleu, correct, format or file.py:function. Repeat it for "
        "several; they replace the task's.",
        metavar="NAME[:WEIGHT]",
    )
    target_tokens: int = setting(64, "The length that the length reward aims at.", at_least=1)
    system_prompt: str | None = setting(None, "Replaces the task's; '' for none.")
    max_prompt_tokens: int = setting(1024, "The limit on a prompt, template included.", at_least=1)
    long_prompts: Literal["cut", "skip"] = setting(
        "cut", "Cut the middle out of a prompt that is over the limit, or leave the prompt out."
    )
    val_examples: int = setting(32, "Held-out prompts for val_reward; 0 for none.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(ModelSettings, DataSettings, TaskSettings, TrainSettings):
    """GRPO."""

    prompts_per_step: int = setting(
        2, "Prompts in a step, over all ranks together.", at_least=1, at_most=65536
    )
    group_size: int = setting(8, "Completions sampled for each prompt.", at_least=2, at_most=4096)
    max_tokens: int | None = setting(
        None, "The limit on a completion. By default 128, or 256 for gsm8k.", at_least=1
    )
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
