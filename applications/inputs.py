"""What the applications that tune a language model on prompts have in common."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from applications.common import absolute
from evaluation.tasks import TASKS
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.data import Dataset, DataSettings, arithmetic
from mlxcluster.data.rows import fold
from mlxcluster.lm import LanguageModel, ModelSettings, ModelSource, Tokenizer, find_model
from mlxcluster.models.outline import outline
from mlxcluster.settings import setting
from mlxcluster.training.application import Plan, Summary
from mlxcluster.training.checkpoints import pin
from mlxcluster.training.prompts import Prompt, PromptEncoder, fingerprint, prompt_limit
from mlxcluster.training.settings import TrainSettings

log = logging.getLogger(__name__)

LORA_LR, ALL_WEIGHTS_LR = 5e-4, 1e-5
# The saved tensors depend on these.
FIXED = ("lora_rank", "lora_alpha", "lora_layers")


@dataclass(frozen=True, kw_only=True)
class TextSettings(ModelSettings, DataSettings, TrainSettings):
    """Task."""

    task: Literal["summarize", "gsm8k", "arithmetic", "custom"] | None = setting(
        None,
        "Supplies a system prompt, and GRPO's rewards. By default custom if a reward file is "
        "named, or else inferred from the columns. arithmetic brings its own data.",
    )
    system_prompt: str | None = setting(None, "Replaces the task's; '' for none.")
    max_tokens: int | None = setting(
        None,
        "The limit on a completion. By default 128, 256 for gsm8k, or 96 for arithmetic.",
        at_least=1,
    )
    max_prompt_tokens: int = setting(1024, "The limit on a prompt, template included.", at_least=1)
    long_prompts: Literal["cut", "skip"] = setting(
        "cut", "Cut the middle out of a prompt that is over the limit, or leave the prompt out."
    )
    val_examples: int = setting(32, "Held-out prompts to validate on; 0 for none.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task == arithmetic.NAME and self.data is None:
            object.__setattr__(self, "data", arithmetic.NAME)


S = TypeVar("S", bound=TextSettings)


@dataclass(frozen=True)
class Inputs(Generic[S]):
    settings: S  # With every default filled in.
    source: ModelSource
    tokenizer: Tokenizer
    max_tokens: int
    train: Sequence[Prompt]
    held_out: Sequence[Prompt]
    summary: Summary

    def plan(self, summary: Summary, **about_a_step: Any) -> Plan:
        """With the lines of the summary and the fields that only the application knows."""
        first = self.train[0]
        return Plan(
            settings=self.settings,
            model_name=self.source.name,
            examples=len(self.train),
            validation_examples=len(self.held_out),
            fingerprints={
                "the model": self.source.fingerprint,
                "the data": fingerprint(self.train),
            },
            summary=self.summary | summary,
            preview={
                "Row": f"{first.example.row.where}: {len(first.tokens)} tokens",
                "Prompt": self.tokenizer.decode(first.tokens, show_controls=True),
                "Reference": first.example.reference or "(none)",
            },
            outline=outline(self.source, self.settings.lora_rank),
            **about_a_step,
        )


class TextWorkload:
    """The part of a `Workload` that loads and saves the model."""

    def __init__(self, inputs: Inputs[Any], xp: Backend, dtype: str) -> None:
        self._inputs = inputs
        pin(Path(inputs.source.reference))
        self._model = LanguageModel(inputs.source, inputs.settings, xp, dtype)
        self._initial = self._model.tuning.initial(inputs.settings.seed)

    def check_fleet(self, params: Params, group: Group) -> None:
        longest = max(len(prompt.tokens) for prompt in self._inputs.train)
        self._model.at(params).check_fleet(group, longest + self._inputs.max_tokens)

    def initial_params(self) -> Params:
        params, self._initial = self._initial, {}  # Too large to keep for nothing.
        return params

    def save(self, params: Params, folder: Path) -> None:
        self._model.tuning.save(params, folder)

    def load(self, folder: Path) -> Params:
        return self._model.tuning.load(folder)


def choose_task(
    settings: TextSettings, data: Dataset, *, own_reward: bool = False
) -> tuple[str, str]:
    """The task's name, and why it was chosen if nobody named it."""
    if settings.task:
        return settings.task, ""
    if own_reward:
        return "custom", " (a reward file is named)"
    if settings.data == arithmetic.NAME:
        return arithmetic.NAME, ""
    is_math = {"question", "answer"} <= {fold(column) for column in data.columns}
    return "gsm8k" if is_math else "summarize", " (inferred from the columns)"


def prepare(given: S, data: Dataset, task_name: str, why: str, **resolved: Any) -> Inputs[S]:
    task, source = TASKS[task_name], find_model(given.model)
    tokenizer = Tokenizer(source)
    system_prompt = task.system_prompt if given.system_prompt is None else given.system_prompt
    max_tokens = given.max_tokens or task.max_tokens
    limit = prompt_limit(source, given.max_prompt_tokens, max_tokens)
    encoder = PromptEncoder(tokenizer, system_prompt, limit, may_cut=given.long_prompts == "cut")
    train = encoder.encode(data.train)
    held_out = encoder.encode(data.validation or data.test, most=given.val_examples)
    encoder.report(has_prompts=bool(train))
    if given.val_examples and not held_out:
        log.warning("No prompt is held out, so nothing will be validated. That needs more rows.")

    resolved |= {
        "model": source.reference,
        "data": absolute(given.data),
        "task": task_name,
        "system_prompt": system_prompt,
        "max_tokens": max_tokens,
        "lr": given.lr if given.lr is not None else LORA_LR if given.lora_rank else ALL_WEIGHTS_LR,
    }
    tuned = f"LoRA of rank {given.lora_rank}" if given.lora_rank else "all weights"
    split = "validation" if data.validation else "test"
    summary = {
        "Model": f"{given.model}, {tuned}",
        "Data": f"{data.name}: {len(train)} training and {len(held_out)} {split} prompts",
        "Task": task_name + why,
    }
    settings = replace(given, **resolved)
    return Inputs(settings, source, tokenizer, max_tokens, train, held_out, summary)
