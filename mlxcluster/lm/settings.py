"""Which model to train, which part of it, and how chats are written for it."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.source import ModelSource
from mlxcluster.paths import user_path
from mlxcluster.settings import Settings, setting
from mlxcluster.text import read_text

S = TypeVar("S", bound="ChatSettings")

NO_TEMPLATE = "none"
MAX_TEMPLATE_BYTES = 1 << 19
# What a chat supplies, and the arguments with which transformers would do something else.
NOT_VARIABLES = {"messages", "conversation", "tools", "add_generation_prompt", "chat_template"}
NOT_VARIABLES |= {"tokenize", "continue_final_message", "return_assistant_tokens_mask"}


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings(Settings):
    """Quantization."""

    quantize: Literal["4", "8", "none"] | None = setting(
        None,
        "Quantize the base model to so many bits as it loads. By default as a checkpoint was "
        "trained, or else none.",
    )

    def quantized(self, source: ModelSource) -> ModelSource:
        if self.quantize is None:
            return source
        bits = None if self.quantize == "none" else int(self.quantize)
        if source.is_stored_quantized and bits:
            raise InputError(
                f"{source.name} is already quantized. Drop --quantize, or use an unquantized model."
            )
        return replace(source, quantize=bits)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(QuantizeSettings):
    """Model."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub name, a model folder, a checkpoint, or an mlx-lm or PEFT adapter to build on.",
        metavar="NAME",
    )
    lora_rank: int = setting(8, "LoRA's rank; 0 trains all weights.", at_least=0, at_most=4096)
    lora_alpha: float = setting(16.0, "LoRA's update is scaled by alpha / rank.", above=0)
    lora_layers: int | None = setting(
        None, "Put LoRA on only this many of the last blocks, to save memory and time.", at_least=1
    )
    lora_targets: tuple[str, ...] = setting(
        (),
        "The layers that take LoRA: attention, mlp, experts, all, or names such as q_proj. By "
        "default all but a mixture's routed experts.",
        metavar="NAME[,NAME]",
    )
    grad_checkpoint: bool = setting(
        False, "Hold one block's activations at a time, for one more forward pass."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = {name.strip() for names in self.lora_targets for name in names.split(",")}
        object.__setattr__(self, "lora_targets", tuple(sorted(names)))
        need_lora = {
            "--lora-layers": self.lora_layers,
            "--lora-targets": self.lora_targets,
            "--quantize": self.quantize not in (None, "none"),
        }
        for flag, is_given in need_lora.items():
            if is_given and not self.lora_rank:
                raise InputError(f"{flag} needs LoRA. Drop it, or pass a --lora-rank above 0.")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    """Chat template."""

    chat_template: str | None = setting(
        None,
        "A Jinja file, or none to join the messages as plain text. By default the checkpoint's "
        "or the model's own.",
        metavar="FILE|none",
    )
    chat_template_kwargs: str | None = setting(
        None,
        """Variables for it, such as '{"enable_thinking": false}'. By default the checkpoint's.""",
        metavar="JSON",
    )
    chat_template_date: str | None = setting(
        None,
        "The day that it is told, as YYYY-MM-DD, or today. By default the day on which the run "
        "or the checkpoint's run began.",
        metavar="DATE",
    )

    @property
    def template_variables(self) -> dict[str, Any]:
        try:
            variables = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            variables = None
        if not isinstance(variables, dict):
            raise InputError(
                """--chat-template-kwargs must be a JSON object such as '{"enable_thinking": """
                f"false}}', not {self.chat_template_kwargs!r:.80}."
            )
        for name in variables:
            if name in NOT_VARIABLES or not name.isidentifier():
                raise InputError(f"--chat-template-kwargs cannot set {name!r:.80}. Remove it.")
        return variables

    @property
    def template_date(self) -> datetime.date | None:
        """None for the day on which a chat is written."""
        if self.chat_template_date is None or self.chat_template_date.lower() == "today":
            return None
        try:
            return datetime.date.fromisoformat(self.chat_template_date)
        except ValueError:
            raise InputError(
                f"--chat-template-date must be like 2026-03-31, not {self.chat_template_date!r}."
            ) from None

    def on_day(self: S, today: str) -> S:
        """With the date fixed, so that all ranks, and a resume, see the same."""
        return self if self.template_date else replace(self, chat_template_date=today)

    def inheriting(self: S, trained: Mapping[str, Any]) -> S:
        """With a checkpoint's variables and date. Its template is among its files."""
        names = ("chat_template_kwargs", "chat_template_date")
        return replace(self, **{x: trained.get(x) for x in names if getattr(self, x) is None})

    def applied_to(self, source: ModelSource) -> ModelSource:
        """A run stores its template's text in place of the file's name."""
        if (template := self.chat_template) is None:
            return source
        if template.lower() == NO_TEMPLATE:
            return replace(source, chat_template="")
        return replace(source, chat_template=template if _is_jinja(template) else _read(template))


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(name: str) -> str:
    path = user_path(name)
    try:
        text = read_text(path) if path.stat().st_size <= MAX_TEMPLATE_BYTES else ""
    except OSError as error:
        raise InputError(
            f"Cannot read --chat-template {name}: {error.strerror or first_line(error)}. "
            f"Pass a Jinja file, or {NO_TEMPLATE}."
        ) from error
    if not _is_jinja(text) or path.suffix.lower() == ".json":
        raise InputError(
            f"--chat-template {name} is no Jinja template of up to 512 KiB. Pass a file such as "
            "a model's chat_template.jinja."
        )
    return text
