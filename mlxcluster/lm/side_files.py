"""The files that go beside a model's or an adapter's tensors: config, tokenizer and template."""

import json
import re
import shutil
from pathlib import Path

from mlxcluster.lm.model_config import Config, config_for_both
from mlxcluster.lm.source import (
    SIDE_FILES,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    ModelSource,
    read_json,
)

_TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER_FILES += ["vocab.*", "merges.txt"]
_OF_A_MODEL = re.compile(
    r""".+\.(safetensors|index\.json|jinja|model|tiktoken) | (merges|vocab)\.txt
    | ((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json
    | (tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template|manifest)\.json""",
    re.VERBOSE,
)


def is_of_a_model(path: Path) -> bool:
    """As against what only lies in its folder, such as a credentials.json."""
    return bool(_OF_A_MODEL.fullmatch(path.name))


def save_side_files(
    source: ModelSource, folder: Path, dtype: str, quantization: Config | None = None
) -> None:
    for path in {path for pattern in SIDE_FILES for path in source.folder.glob(pattern)}:
        if is_of_a_model(path) and not path.name.endswith((".index.json", "manifest.json")):
            shutil.copyfile(path, folder / path.name)
    config = _with_dtype(config_for_both(source.config), dtype)
    if quantization:
        config |= {"quantization": quantization, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_overrides(source, folder)
    if source.chat_template == "":  # To an adapter, the empty file says "not the base model's".
        (folder / TEMPLATE_FILE).unlink()


def _with_dtype(config: Config, dtype: str) -> Config:
    stale = ("torch_dtype", "quantization", "quantization_config")
    config = {key: value for key, value in config.items() if key not in stale} | {"dtype": dtype}
    if config.get("text_config"):
        config["text_config"] = _with_dtype(config["text_config"], dtype)
    return config


def save_overrides(source: ModelSource, folder: Path) -> None:
    """The tokenizer and the template, where they are not the base model's."""
    if source.tokenizer_folder != source.folder:
        for pattern in _TOKENIZER_FILES:
            for path in filter(Path.is_file, source.tokenizer_folder.glob(pattern)):
                shutil.copyfile(path, folder / path.name)
    if source.chat_template is None:
        return
    (folder / TEMPLATE_FILE).write_bytes(source.chat_template.encode())
    # The other places in which a library would find the old one.
    (folder / "chat_template.json").unlink(missing_ok=True)
    if (path := folder / TOKENIZER_CONFIG).exists():
        config = {key: value for key, value in read_json(path).items() if key != "chat_template"}
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
