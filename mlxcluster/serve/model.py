"""What is served, and within which limits: the settings, completed from the model's files."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxcluster.errors import InputError, warn_once
from mlxcluster.lm import ChatSettings, ModelSource, find_model
from mlxcluster.paths import user_path
from mlxcluster.serve.names import BASE
from mlxcluster.serve.settings import LEAST_CACHE, MOST_TOKENS, USUAL_CONTEXT, ServeSettings
from mlxcluster.training.checkpoints import LATEST, MANIFEST, saved_steps, trained_with
from mlxcluster.training.lease import LOCK, is_being_written

log = logging.getLogger(__name__)

# What a request may ask for, from and to.
SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, 1 << 31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Model:
    """One that a request can name."""

    source: ModelSource
    system_prompt: str
    chat: ChatSettings
    run: Path | None = None  # The run folder that is followed.

    @property
    def checkpoint(self) -> str | None:
        folder = self.source.adapter or self.source.folder
        folder = folder.parent if folder.name == "adapters" else folder
        return folder.name if (folder / MANIFEST).exists() else None


@dataclass(frozen=True)
class Served:
    # The default one as it was typed, the adapters beside it and, if it has an adapter, `BASE`.
    models: dict[str, Model]
    context: int
    cache_tokens: tuple[int, int]  # The least, and the most if there is memory to spare.
    sampling: dict[str, Any]  # The model's defaults.

    @property
    def names(self) -> list[str]:
        return list(self.models)

    @property
    def default(self) -> Model:
        return self.models[self.names[0]]

    @property
    def source(self) -> ModelSource:
        return self.default.source

    def within(self, cache_tokens: int) -> "Served":
        return replace(self, context=min(self.context, cache_tokens))


def describe(settings: ServeSettings, *, has_peers: bool = False, is_first: bool = True) -> Served:
    """Only the first rank reads `--adapter`."""
    default = _model(settings.model, settings)
    models = {f"./{BASE}" if settings.model == BASE else settings.model: default}
    for name, path in settings.adapters if is_first else ():
        if name in (BASE, *models):
            raise InputError(f"Two models are named {name}. Pass --adapter OTHER_NAME={path}.")
        models[name] = _model(path, settings)
        _check_shares_base(path, models[name].source, default.source)
    if settings.follow and is_first and not any(model.run for model in models.values()):
        raise InputError(f"--follow needs a run folder, and {settings.model} is none.")
    if default.source.adapter:
        models[BASE] = replace(default, source=replace(default.source, adapter=None), run=None)
    most = _longest_context(settings, default.source, has_peers)
    return Served(models, *_limits(settings, most), _sampling_defaults(default.source))


def _model(name: str, settings: ServeSettings) -> Model:
    folder = user_path(name).resolve()
    if settings.follow and (folder / LOCK).exists():
        _await_first_checkpoint(folder)
    is_followed = settings.follow and bool(saved_steps(folder))
    source, trained = settings.quantized(find_model(name)), trained_with(Path(name))
    if is_followed and not source.adapter:
        raise InputError(
            f"--follow takes up LoRA adapters, and {name} trains all weights. Drop --follow, and "
            "start the server again for a later checkpoint."
        )
    system = settings.system_prompt
    if system is None:
        system = trained.get("system_prompt") or ""
    return Model(source, system, settings.inheriting(trained), folder if is_followed else None)


def _await_first_checkpoint(run: Path) -> None:
    while not (run / LATEST).exists() and is_being_written(run):
        warn_once(log, f"Waiting for the first checkpoint of {run}.")
        time.sleep(0.5)
    if not saved_steps(run):
        raise InputError(f"{run} has ended without a checkpoint. Train it again.")


def _check_shares_base(path: str, source: ModelSource, default: ModelSource) -> None:
    if not source.adapter:
        raise InputError(f"--adapter {path} is a whole model. Give it a server of its own.")
    if source.name != default.name:
        raise InputError(
            f"--adapter {path} is for {source.name}, not {default.name}. Give it a server of "
            "its own."
        )
    if source.quantize != default.quantize:
        raise InputError(
            f"--adapter {path} was trained with another --quantize than the served model has. "
            "Pass the --quantize to use for all."
        )


def _longest_context(settings: ServeSettings, source: ModelSource, has_peers: bool) -> int:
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
    return most or USUAL_CONTEXT


def _limits(settings: ServeSettings, longest: int) -> tuple[int, tuple[int, int]]:
    """The context and the cache's range. `Served.within` then fits the one to the other."""
    context = settings.context or min(longest, MOST_TOKENS)
    least = max(settings.cache_tokens or LEAST_CACHE, settings.context or 0)
    least = max(least, min(context, USUAL_CONTEXT))
    most = least if settings.cache_tokens else max(least, min(2 * context, MOST_TOKENS))
    return min(context, most), (least, most)


def _sampling_defaults(source: ModelSource) -> dict[str, Any]:
    config = source.generation_config
    found = {name: config[name] for name in SAMPLING_RANGES if config.get(name) is not None}
    for name, value in found.items():
        (low, high), kinds = SAMPLING_RANGES[name], int if name == "top_k" else int | float
        if not (isinstance(value, kinds) and low <= value <= high):
            raise InputError(
                f"{name} in {source.name}'s generation_config.json must be from {low} to {high}, "
                f"not {value!r}. Correct the file."
            )
    return found | ({"temperature": 0.0} if config.get("do_sample") is False else {})
