"""A model's files: found, and described without loading a framework or fetching its weights."""

import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.fingerprint import Fingerprint, fingerprint_of
from mlxcluster.lm.hub import open_repo
from mlxcluster.lm.model_config import config_for_both, text_config
from mlxcluster.lm.shards import WEIGHT_FILES, Shard, shards_in
from mlxcluster.lm.weight_mapping import UNUSED, block_of
from mlxcluster.paths import user_path
from mlxcluster.text import read_text

# Weights are read from safetensors only, and no code is fetched.
SIDE_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken"]
ADAPTER_CONFIG = "adapter_config.json"
QUANTIZE_KEY = "base_model_bits"  # In an adapter's config, the --quantize that it was trained with.
TEMPLATE_FILE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"


@dataclass(frozen=True)
class ModelSource:
    # Hub names or absolute paths: of what was asked for, and of its base model. They differ
    # when an adapter was asked for.
    reference: str
    name: str
    folder: Path
    shards: list[Shard] = field(compare=False)
    config: dict[str, Any]
    adapter: Path | None = None
    # In place of the model's own: an adapter's, or the user's. "" is no template at all.
    chat_template: str | None = None
    # The bits that its weights are quantized to as they load.
    quantize: int | None = None

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def text_config(self) -> dict[str, Any]:
        """A multimodal model's config holds its language model's."""
        return text_config(self.config)

    @property
    def is_mlx_quantized(self) -> bool:
        return "quantization" in self.config

    @property
    def is_stored_quantized(self) -> bool:
        configs = (self.config, self.config.get("text_config", {}))
        return self.is_mlx_quantized or any(c.get("quantization_config") for c in configs)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantize) or self.is_stored_quantized

    @property
    def needs_a_quantizer(self) -> bool:
        """Whether its files are in a format other than MLX's or gpt-oss's, such as AWQ."""
        method = (self.config.get("quantization_config") or {}).get("quant_method")
        return self.is_stored_quantized and not self.is_mlx_quantized and method != "mxfp4"

    @property
    def context_tokens(self) -> int | None:
        config = self.text_config
        return config.get("max_position_embeddings") or config.get("n_positions")

    @property
    def rope_switch(self) -> int | None:
        """With LongRoPE, the length beyond which the rotary embedding changes for all positions."""
        config = self.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if "long_factor" not in rope:
            return None
        completed = text_config(config_for_both(self.config))  # With transformers' defaults.
        return completed["rope_scaling"].get("original_max_position_embeddings")

    @property
    def has_sliding_window(self) -> bool:
        config = self.text_config
        return bool(config.get("sliding_window") and config.get("use_sliding_window", True))

    @property
    def vocabulary_size(self) -> int | None:
        return self.text_config.get("vocab_size")

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter that was saved with a tokenizer was trained with that one."""
        if self.adapter and (self.adapter / "tokenizer.json").exists():
            return self.adapter
        return self.folder

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    @property
    def end_tokens(self) -> set[int]:
        """Chat models often name a second end token in their generation config alone."""
        found: set[int] = set()
        for config in (self.config, self.generation_config):
            ids = config.get("eos_token_id")
            found.update(ids if isinstance(ids, list) else [] if ids is None else [ids])
        return found

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        adapter_files = sorted(self.adapter.glob("adapter*.safetensors")) if self.adapter else []
        return fingerprint_of([*self.shards, *map(Shard, adapter_files)], self.quantize)

    def fetch_blocks(self, blocks: Collection[int | None]) -> None:
        """The shards of these blocks, with None for the embedding and the head."""
        for shard in self.shards:
            used = (key for key in shard.tensors() if not UNUSED.search(key))
            if any(block_of(key) in blocks for key in used):
                shard.fetch()

    def fetch_all(self) -> Path:
        """The folder with every shard in it, for a library that reads the model by itself."""
        for shard in self.shards:
            shard.fetch()
        return self.folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return found


def find_model(name: str, base: str | None = None, *, flag: str = "--model") -> ModelSource:
    """A full model, or an adapter together with `base`, or else the model that it names."""
    name, folder, shards = _find_folder(name, flag)
    if (folder / "latest").is_dir():  # A run folder stands for its newest checkpoint.
        folder = (folder / "latest").resolve()
        name, shards = str(folder), shards_in(folder)
    adapter = next(
        (f for f in (folder, folder / "adapters") if (f / ADAPTER_CONFIG).exists()), None
    )
    if adapter and not shards:
        config = read_json(adapter / ADAPTER_CONFIG)
        if not (base := base or config.get("base_model_name_or_path") or config.get("model")):
            raise InputError(
                f"{adapter / ADAPTER_CONFIG} names no base model. Add base_model_name_or_path."
            )
        source = _describe(name, *_find_folder(base, flag), adapter)
        if (bits := config.get(QUANTIZE_KEY)) not in (None, 4, 8):
            raise InputError(f"{QUANTIZE_KEY} in {adapter / ADAPTER_CONFIG} must be 4 or 8.")
        return source if source.is_stored_quantized else replace(source, quantize=bits)
    if adapter:
        raise InputError(
            f"{folder} holds both a model and an adapter. Move the adapter to a folder of its "
            "own, and pass the one you mean."
        )
    return _describe(name, name, folder, shards, None)


def _describe(
    reference: str, name: str, folder: Path, shards: list[Shard], adapter: Path | None
) -> ModelSource:
    if not (folder / "config.json").exists():
        raise InputError(f"The model {name} has no config.json. Pass a model or adapter folder.")
    config = read_json(folder / "config.json")
    template = _template_in(adapter) if adapter else None
    source = ModelSource(reference, name, folder, shards, config, adapter, template)
    if "model_type" not in source.config:
        raise InputError(f"{folder / 'config.json'} has no model_type. Restore the file.")
    if not shards:
        raise InputError(
            f"The model {name} has no {WEIGHT_FILES}. Pickled weights are never loaded: "
            "convert them with transformers' save_pretrained."
        )
    return source


def _template_in(folder: Path) -> str | None:
    if (folder / TEMPLATE_FILE).exists():
        return read_text(folder / TEMPLATE_FILE)
    has_config = (folder / TOKENIZER_CONFIG).exists()
    template = read_json(folder / TOKENIZER_CONFIG).get("chat_template") if has_config else None
    return template if isinstance(template, str) else None


def _find_folder(name: str, flag: str) -> tuple[str, Path, list[Shard]]:
    path = user_path(name)
    if name and path.is_dir():
        return str(path.resolve()), path.resolve(), shards_in(path.resolve())
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise InputError(f"The model {name!r} is not a folder. Pass one, or a hub name, as {flag}.")
    try:
        return name, *open_repo(name, [*SIDE_FILES, "adapter*.safetensors"])
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"The model {name} is no folder here, and the hub did not serve it "
            f"({first_line(error)}). Check {flag} and the network, or run `hf auth login`."
        ) from error
