"""What the applications that tune a language model on prompts have in common."""

import datetime
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from applications import first_rules
from applications.common import absolute
from evaluation.tasks import task_named
from mlxcluster.data import Dataset, DataSettings, Example, arithmetic, gym
from mlxcluster.errors import InputError
from mlxcluster.lm import ChatEncoder, ChatSettings, ModelSettings, find_model
from mlxcluster.lm.settings import NO_TEMPLATE
from mlxcluster.settings import setting
from mlxcluster.training.application import Plan, Summary
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.encoded import Encoded, Tally, Tokenized, worth_checking
from mlxcluster.training.prompts import PromptEncoder, prompt_limit
from mlxcluster.training.settings import TrainSettings

log = logging.getLogger(__name__)

LORA_LR, ALL_WEIGHTS_LR = 5e-4, 1e-5
# The saved tensors depend on these.
FIXED = ("lora_rank", "lora_alpha", "lora_layers", "lora_targets", "quantize")

S = TypeVar("S", bound="TextSettings")
T = TypeVar("T", bound=Tokenized)
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class TextSettings(ModelSettings, ChatSettings, DataSettings, TrainSettings):
    """Task."""

    task: str | None = setting(
        None,
        "summarize, gsm8k, arithmetic, custom, or reasoning-gym's gym:NAME. It supplies a system "
        "prompt and GRPO's rewards. By default custom, which has no prompt. arithmetic and "
        "gym:NAME bring their own data.",
        metavar="NAME",
    )
    system_prompt: str | None = setting(
        None, "For the chats that have none. It replaces the task's; '' for none."
    )
    max_tokens: int | None = setting(
        None,
        "The limit on a completion. By default room for the references, and at least 128; 256 "
        "for gsm8k, 96 for arithmetic, or 512 for gym and for an episode with its tools' results.",
        at_least=1,
    )
    max_prompt_tokens: int | None = setting(
        None,
        "The limit on a prompt, template included. By default what the model's context leaves.",
        at_least=1,
    )
    long_prompts: Literal["cut", "skip"] = setting(
        "cut", "Cut the middle out of a prompt that is over the limit, or leave the prompt out."
    )
    val_examples: int = setting(32, "Held-out prompts to validate on; 0 for none.", at_least=0)
    data_rules: int = setting(
        2,
        "The version of the rules that turn rows into examples. A run keeps the one it began with.",
        at_least=1,
        at_most=2,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is None:
            return
        name, colon, options = self.task.strip().partition(":")
        object.__setattr__(self, "task", name.lower() + colon + options)
        task_named(self.task)
        if _brings_data(self.task) and self.data is None:
            object.__setattr__(self, "data", self.task)


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(TextSettings):
    """Answers."""

    max_tokens: int | None = setting(
        None, "Cut answers at this length. By default they are whole.", at_least=1
    )
    max_length: int | None = setting(
        None, "Keep only so many first tokens of a row, its prompt included.", at_least=2
    )


def _brings_data(task: str) -> bool:
    return task == arithmetic.NAME or task.startswith(gym.PREFIX)


class Encoder(Protocol[T_co]):
    @property
    def tally(self) -> Tally: ...
    def __call__(self, example: Example) -> T_co | None: ...
    def nothing_fits(self) -> InputError: ...


@dataclass(frozen=True)
class Inputs(Generic[S, T]):
    settings: S  # With every default filled in.
    chats: ChatEncoder
    train: Encoded[T]
    held_out: Sequence[T]
    fingerprint: str
    summary: Summary

    @property
    def longest(self) -> int:
        """In tokens, as far as the rows were checked."""
        held_out = (len(tokens) for example in self.held_out for tokens in example.sequences)
        return max(self.train.longest, *held_out, 1)

    def plan(self, summary: Summary, **about_a_step: Any) -> Plan:
        """With the lines of the summary and the fields that only the application knows."""
        source = self.chats.source
        return Plan(
            settings=self.settings,
            model_name=source.name,
            examples=len(self.train),
            validation_examples=len(self.held_out),
            fingerprints={"the model": source.fingerprint, "the data": self.fingerprint},
            summary=self.summary | summary,
            **about_a_step,
        )


def choose_task(settings: TextSettings, *, has_own_reward: bool = False) -> str:
    """Only the bundled data comes with a task. That of a user's data is never guessed."""
    if settings.task or has_own_reward:
        return settings.task or "custom"
    if settings.data is None:
        return "summarize"
    return settings.data if _brings_data(settings.data) else "custom"


def open_model(given: S, task: str) -> tuple[S, ChatEncoder]:
    """The settings, with the defaults that GRPO and SFT share filled in."""
    source = given.quantized(find_model(given.model))
    dated = given.on_day(datetime.date.today().isoformat())
    settings = dated.inheriting(trained_with(Path(source.reference)))
    chats = ChatEncoder(source, settings)
    usual_lr = LORA_LR if given.lora_rank else ALL_WEIGHTS_LR
    resolved: dict[str, Any] = {
        "model": source.reference,
        "quantize": str(source.quantize) if source.quantize else given.quantize,
        "task": task,
        "lr": usual_lr if given.lr is None else given.lr,
        "chat_template": given.chat_template and (chats.source.chat_template or NO_TEMPLATE),
        "data": absolute(given.data),
    }
    if given.system_prompt is None:
        resolved["system_prompt"] = task_named(task).system_prompt
    return replace(settings, **resolved), chats


def prompt_encoder(settings: TextSettings, chats: ChatEncoder) -> PromptEncoder:
    limit = prompt_limit(chats.source, settings.max_prompt_tokens, settings.max_tokens or 1)
    may_cut = settings.long_prompts == "cut"
    return PromptEncoder(chats, settings.system_prompt or "", limit, may_cut)


def prepare(
    settings: S, model_name: str, chats: ChatEncoder, data: Dataset, encode: Encoder[T]
) -> Inputs[S, T]:
    candidates = data.validation or data.test
    if settings.data_rules == 1:
        prompts = prompt_encoder(settings, chats)
        train, held_out, fingerprint = first_rules.encode(
            data.train, candidates, settings.val_examples, encode, prompts
        )
    else:
        train = Encoded(data.train, encode, worth_checking(data.train))
        held_out = list(filter(None, map(encode, candidates.sample(settings.val_examples))))
        both = data.train.fingerprint + train.tokens_digest
        fingerprint = hashlib.sha256(both.encode()).hexdigest()[:16]
    if not train:
        raise encode.nothing_fits()
    encode.tally.report(is_complete=train.is_all_checked)
    if settings.val_examples and not held_out:
        log.warning("No prompt is held out, so nothing will be validated. That needs more rows.")

    tuned = f"LoRA of rank {settings.lora_rank}" if settings.lora_rank else "all weights"
    if settings.lora_targets:
        tuned += f" on {', '.join(settings.lora_targets)}"
    split = "validation" if data.validation else "test"
    summary = {
        "Model": f"{model_name}, {tuned}",
        "Data": f"{data.name}: {len(train)} training and {len(held_out)} {split} prompts",
        "Layout": data.layout,
        "Task": f"{settings.task}, with no system prompt"
        if not settings.system_prompt
        else f"{settings.task}, with the system prompt {settings.system_prompt!r:.200}",
    }
    return Inputs(settings, chats, train, held_out, fingerprint, summary)
