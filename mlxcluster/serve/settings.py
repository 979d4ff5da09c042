"""The settings of `mlxcluster serve`."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from mlxcluster import units
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.errors import InputError
from mlxcluster.lm.settings import ChatSettings, ModelSettings, QuantizeSettings
from mlxcluster.paths import user_path
from mlxcluster.settings import setting
from mlxcluster.transport.interfaces import is_loopback

KEY_VARIABLE = "MLXCLUSTER_API_KEY"
USUAL_CONTEXT = 8192  # The least by default, and that of a model which names none.
LEAST_CACHE, MOST_TOKENS = 1 << 14, 1 << 17


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ChatSettings, QuantizeSettings, PlacementSettings):
    """Serving."""

    model: str = setting(
        ModelSettings.model,
        "A checkpoint, a run folder, an adapter, a model folder or a hub name.",
        metavar="NAME",
        positional=True,
    )
    adapter: tuple[str, ...] = setting(
        (),
        "One more adapter, checkpoint or run folder of the same base, for requests that name it.",
        metavar="[NAME=]PATH",
    )
    follow: bool = setting(False, "Take up each new checkpoint of the LoRA runs that are served.")
    parallel: Literal["mp", "dp"] = setting(
        "mp", "mp splits the layers over the ranks. dp keeps the whole model on each."
    )
    dtype: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "For compute, weights and the KV cache. auto is bf16 when that is faster on every rank.",
    )
    host: str = setting(
        "127.0.0.1", "The address to listen on. Any but loopback needs a key.", metavar="ADDRESS"
    )
    port: int = setting(8080, "0 takes a free one.", at_least=0, at_most=65535)
    api_key: tuple[str, ...] = setting(
        (),
        "Clients must send one of these as a bearer token or x-api-key. By default those in "
        f"{KEY_VARIABLE}, with spaces between them.",
        metavar="KEY",
    )
    allow_origin: tuple[str, ...] = setting(
        (), "A site whose pages may call the API, such as http://localhost:5050.", metavar="URL"
    )
    system_prompt: str | None = setting(
        None, "For a chat that has none. By default the one that a checkpoint was trained with."
    )
    max_tokens: int = setting(32768, "The limit on a reply, if its request names none.", at_least=1)
    context: int | None = setting(
        None,
        "The most tokens of a prompt and its reply together. By default as many as the model "
        "takes and the KV cache holds.",
        at_least=2,
    )
    max_batch: int = setting(16, "Requests that a replica works on at once.", at_least=1)
    max_queue: int = setting(64, "Requests of one client that may wait. More get 429.", at_least=0)
    max_body_bytes: int = setting(8 << 20, "A larger request gets 413.", at_least=1)
    max_messages: int = setting(4096, "A request with more messages gets 400.", at_least=1)
    cache_tokens: int | None = setting(
        None,
        "The size of a replica's KV cache. It is never below --context. By default two contexts, "
        f"from {LEAST_CACHE} to {MOST_TOKENS} tokens, as memory allows.",
        at_least=1,
    )
    memory: tuple[str, ...] = setting(
        (),
        "What a rank may use, such as 8GB: once for all, or once per rank. By default what is "
        "free.",
        metavar="SIZE",
        aliases=("--max-memory",),
    )

    def __post_init__(self) -> None:
        self.memory_bytes()
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.keys):
            raise InputError(
                "--api-key must be ASCII with no spaces, since it travels in a header."
            )
        for origin in self.allow_origin:
            if not re.fullmatch(r"https?://[^/\s]+/?", origin, re.IGNORECASE):
                raise InputError(
                    f"--allow-origin must look like http://localhost:5050, not {origin!r}."
                )

    def memory_bytes(self) -> list[float]:
        return [units.parse_limit(text, "--memory") for text in self.memory]

    @property
    def adapters(self) -> list[tuple[str, str]]:
        """Each one's name and path. A folder such as runs/lr=0.1 is a path alone."""
        named = (re.fullmatch(r"([^=]+)=(.+)", text) for text in self.adapter)
        return [
            (found[1], found[2]) if found and not user_path(text).exists() else (text, text)
            for text, found in zip(self.adapter, named, strict=True)
        ]

    @property
    def keys(self) -> list[str]:
        given = [key.strip() for key in self.api_key if key.strip()]
        return given or os.environ.get(KEY_VARIABLE, "").split()

    def check_exposure(self) -> None:
        """Not on construction, since only the rank that listens needs the key."""
        if not (self.keys or is_loopback(self.host)):
            raise InputError(
                f"--host {self.host} lets other machines in, so it needs a key. "
                f"Pass --api-key, or set {KEY_VARIABLE}."
            )
