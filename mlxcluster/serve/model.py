"""What is served, and within which limits: the settings, completed from the model's files."""

from dataclasses import dataclass
from pathlib import Path

from mlxcluster.errors import InputError
from mlxcluster.lm import ChatSettings, ModelSource, find_model
from mlxcluster.serve.settings import USUAL_CONTEXT, ServeSettings
from mlxcluster.training.checkpoints import trained_with

BASE = "base"


@dataclass(frozen=True)
class Served:
    source: ModelSource
    names: list[str]  # As it was typed and, if it has an adapter, `BASE` for the model without.
    system_prompt: str
    chat: ChatSettings
    context: int
    cache_tokens: int


def describe(settings: ServeSettings, *, has_peers: bool = False) -> Served:
    source, system = settings.quantized(find_model(settings.model)), settings.system_prompt
    most = source.context_tokens
    if most and (settings.context or 0) > most:
        raise InputError(f"--context must be at most {most}, which is all that {source.name} has.")
    if has_peers and settings.parallel == "mp" and source.rope_switch:
        most = source.rope_switch
        if (settings.context or 0) > most:
            raise InputError(
                f"{source.name} changes its rotary embedding after {most} tokens, and beyond that "
                f"runs only as a whole. Pass a --context of at most {most}, or --parallel dp."
            )
    context = settings.context or min(most or USUAL_CONTEXT, USUAL_CONTEXT)
    trained = trained_with(Path(settings.model))
    if system is None:
        system = trained.get("system_prompt") or ""
    name = f"./{BASE}" if settings.model == BASE else settings.model
    names = [name, BASE] if source.adapter else [name]
    chat = settings.inheriting(trained)
    return Served(source, names, system, chat, context, max(settings.cache_tokens, context))
