"""The built-in language models' tokenizer: a token for each byte of UTF-8, and one for the end."""

import json
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host

END, VOCABULARY = 256, 257
_END_TEXT = "<|endoftext|>"


def encode(text: str) -> Host:
    return np.frombuffer(text.encode(), np.uint8)


def decode(tokens: list[int]) -> str:
    pieces = (_END_TEXT.encode() if token == END else bytes([token]) for token in tokens)
    return b"".join(pieces).decode(errors="replace")


def save_tokenizer(folder: Path) -> None:
    """As a byte-level BPE with no merges, which transformers and mlx-lm read."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # That format spells a byte as itself if it is printable, and the rest in order from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    pieces = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TEXT])
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(about), encoding="utf-8")
