"""`mlxcluster generate`: try a model on one prompt."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxcluster.algorithms.fleet_predictor import PredictorSettings
from mlxcluster.arrays.random import Stream
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.command import Command, Session
from mlxcluster.data import Example
from mlxcluster.data.rows import Row
from mlxcluster.errors import InputError
from mlxcluster.lm import (
    ChatEncoder,
    ChatSettings,
    ModelSettings,
    Sampling,
    find_model,
)
from mlxcluster.lm.footprint import Demand
from mlxcluster.lm.settings import QuantizeSettings
from mlxcluster.settings import setting
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.prompts import PromptEncoder, prompt_limit
from mlxcluster.tui.progress import harmless

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ChatSettings, QuantizeSettings, PredictorSettings, PlacementSettings):
    """Generation."""

    model: str = setting(
        ModelSettings.model,
        "A checkpoint, a run folder, an adapter, a model folder or a hub name.",
        metavar="NAME",
        positional=True,
        aliases=("--checkpoint-dir",),
    )
    prompt: str | None = setting(None, "By default read from standard input.")
    system_prompt: str | None = setting(
        None, "By default the one that a checkpoint was trained with."
    )
    max_tokens: int = setting(256, "The limit on the completion.", at_least=1)
    temperature: float = setting(0.0, "0 always takes the likeliest token.", at_least=0)
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens that add up to this.", above=0, at_most=1
    )
    seed: int = setting(0, "For sampling.")
    dtype: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "For compute and weights. auto is bf16 when every rank has a GPU that suits it."
    )


def run(settings: GenerateSettings, session: Session) -> None:
    source, group = settings.quantized(find_model(settings.model)), session.group
    trained = trained_with(Path(settings.model))
    text = group.gather_json(_prompt(settings) if group.rank == 0 else None)[0]
    if not text.strip():
        raise InputError("The prompt is empty. Pass --prompt TEXT, or pipe it in.")
    chats, system = ChatEncoder(source, settings.inheriting(trained)), settings.system_prompt
    system = trained.get("system_prompt", "") if system is None else system
    encoder = PromptEncoder(chats, system, prompt_limit(source, None, settings.max_tokens))
    # An argument that is not UTF-8 arrives with surrogates, which no tokenizer accepts.
    text = text.encode(errors="replace").decode()
    [prompt] = encoder.encode_all([Example.of(text, None, Row("The prompt", {}))])
    tokenizer = chats.tokenizer

    demand = Demand(
        source=chats.source,
        prompts=1,
        rows=1,
        prompt_tokens=len(prompt.tokens),
        row_tokens=settings.max_tokens,
        micro_batch=1,
        fixed=("--max-prompt-tokens",),
    )
    model = session.load(demand, settings, settings.dtype)
    sampling = Sampling(
        settings.max_tokens, tokenizer.end_tokens, settings.temperature, settings.top_p
    )

    def complete() -> list[int]:
        if model.replica.layout.copy_of(group.rank):  # The first copy is enough.
            return []
        return model.sample([prompt.tokens], [[Stream(settings.seed)]], sampling)[0][0]

    tokens = model.replica.lead(complete)
    if group.rank > 0:
        return
    print(harmless(tokenizer.decode(tokens).removeprefix(" ").strip("\n")))
    if tokens[-1] not in tokenizer.end_tokens:
        log.warning(f"The completion was cut off at --max-tokens {settings.max_tokens}.")


def _prompt(settings: GenerateSettings) -> str:
    if settings.prompt is not None:
        return settings.prompt
    if sys.stdin.isatty():
        print("Type or paste a prompt, then press Enter and Ctrl-D.", file=sys.stderr)
    typed = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    # The final line break is not part of the prompt.
    return typed.replace("\r\n", "\n").removesuffix("\n")


COMMAND = Command(
    "Try a model or a checkpoint on a prompt.",
    GenerateSettings,
    run,
    arguments_for_ranks=lambda settings: [f"--prompt={_prompt(settings)}"],
)
