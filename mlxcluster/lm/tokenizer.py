"""Between users' text and a model's tokens."""

import logging
import math
import os
import re
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.source import ModelSource

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Unicode sets this character aside for a program's internal use.
ESCAPE = "\ufdd0"
# A tokenizer holds some 300 bytes for each character that it is given at once.
_PIECE_CHARS = 1 << 16
LONGEST_TOKEN_CHARS = 32
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # A word in some kind of brackets.
# Byte-level vocabularies spell the bytes that do not print as characters from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}


class TooLong(Exception):
    """A text has more tokens than the caller has room for."""


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        # Without torch, transformers warns on import that it can only tokenize.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        logging.getLogger("transformers").setLevel(logging.ERROR)
        self._source = source
        self._encoding = threading.Lock()
        try:
            self._inner = AutoTokenizer.from_pretrained(
                source.tokenizer_folder, trust_remote_code=False
            )
        except Exception as error:  # transformers raises every kind of error for a bad folder.
            raise InputError(
                f"{source.name}'s tokenizer does not load: {first_line(error)}."
            ) from error
        if not self._inner.encode("text", add_special_tokens=False):
            raise InputError(f"{source.name} has no tokenizer files. Copy them into its folder.")
        if source.chat_template is not None:
            self._inner.chat_template = source.chat_template or None
        self.template: str | dict[str, str] | None = self._inner.chat_template
        added = self._inner.added_tokens_decoder
        self.start_tokens: list[int] = self._inner.encode("")
        self.end_tokens = frozenset((source.end_tokens | {self._inner.eos_token_id}) - {None})
        # The end tokens that only a template writes, unlike those that text can spell too.
        self.stop_tokens = self.end_tokens.intersection(added)
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        self._controls = {token.content: id_ for id_, token in added.items() if token.special}
        self._control_ids = frozenset(self._controls.values())
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = _any_of(map(re.escape, longest_first))
        # Markers structure a chat without being special, as Qwen's <tool_call> does. No option
        # makes a tokenizer pass over them, so text is cut before the last character of one.
        tags = filter(_TAG.fullmatch, self.added_tokens.keys() - self._controls.keys())
        markers = [(re.escape(x[:-1]), re.escape(x[-1])) for x in tags if x in str(self.template)]
        self._marker = _any_of(f"{head}(?={last})" for head, last in markers)
        self._cut = _any_of(f"{ESCAPE}(?<={head}{ESCAPE})(?={last})" for head, last in markers)

    @property
    def eos_token(self) -> int:
        if not self.end_tokens:
            raise InputError(f"{self._source.name} has no end token. Name one in its config.json.")
        own = self._inner.eos_token_id
        return min(self.end_tokens) if own is None else own

    def pieces(self) -> dict[int, str]:
        """What each id stands for. An embedding may be padded with more."""
        return {id_: piece for piece, id_ in self._inner.get_vocab().items()}

    def show(self, tokens: Sequence[int]) -> str:
        """The text exactly, control tokens included."""
        return self._inner.decode(list(tokens), clean_up_tokenization_spaces=False)

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        return self._inner.decode(list(tokens), skip_special_tokens=True)

    def spell(self, tokens: Sequence[int], kept: Collection[int] = ()) -> str:
        """The text without control tokens but those `kept`. More tokens only ever add to it."""
        return self.show([x for x in tokens if x in kept or x not in self._control_ids])

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self._inner.convert_ids_to_tokens(token) or ""
        if found := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(found[1])
        text = self._inner.convert_tokens_to_string([piece])
        if "\ufffd" in text and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        return (piece.replace("\u2581", " ") if "\u2581" in piece else text).encode()

    def for_grammars(self) -> "LLTokenizer":
        """An end token that text can spell must not end a reply in the middle of its grammar."""
        from llguidance.hf import from_tokenizer

        end_tokens = sorted(self.stop_tokens or {self.eos_token})
        try:
            with self._encoding:
                return from_tokenizer(self._inner, eos_token=end_tokens)
        except ValueError as error:
            raise InputError(
                f"{self._source.name}'s tokenizer cannot be held to a grammar: {first_line(error)}."
            ) from error

    def encode_document(self, text: str) -> list[int]:
        """As transformers does it: with the start token, and with control tokens obeyed."""
        return self._known(self._ids(text))

    def encode_text(self, text: str) -> list[int]:
        """`<|im_end|>` in it stays text."""
        return self._encode(text, controls=False)

    def count(self, text: str, most: float = math.inf) -> int:
        """The tokens of a text of any size, give or take one a piece. It stops once past `most`."""
        total = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = text[start : start + _PIECE_CHARS]
            total += len(self._ids(piece, add_special_tokens=False))
            if total > most:
                break
        return total

    def has_controls(self, text: str) -> bool:
        return bool(self._control.search(text))

    def escape(self, text: str) -> str:
        """Users' text, in which neither a template nor `encode_escaped` finds a control token."""
        text = text.replace(ESCAPE, 2 * ESCAPE)
        return self._control.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)

    def escape_markers(self, escaped: str) -> str:
        """Nor, after this, one of the template's other added tokens, such as `<think>`."""
        return self._marker.sub(rf"\1{ESCAPE}", escaped)

    def encode_escaped(self, text: str, limit: float = math.inf) -> list[int]:
        """A template's text. Its own control tokens are obeyed, and escaped ones are text."""
        if len(text) > _PIECE_CHARS and self.count(text, 1.1 * limit) > 1.1 * limit:
            raise TooLong
        tokens: list[int] = []
        for i, part in enumerate(self._cut.split(text)[::2]):
            tokens += self.encode_continuation(part) if i else self._encode_uncut(part)
            if len(tokens) > limit:
                raise TooLong
        return tokens

    def encode_continuation(self, text: str) -> list[int]:
        """Text that opens with no letter, without the space that some put before any text."""
        return self.encode_escaped("a" + text)[len(self._encode("a")) :]

    def apply_template(
        self,
        template: str,
        messages: list[Any],
        tools: Any,
        to_answer: bool,
        variables: Mapping[str, Any],
    ) -> str:
        return self._inner.apply_chat_template(
            messages,
            tools or None,
            chat_template=template,
            add_generation_prompt=to_answer,
            tokenize=False,
            **variables,
        )

    def _encode_uncut(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._encode(text)
        tokens = []
        for i, piece in enumerate(self._control.split(text)):
            as_given = re.sub(f"{ESCAPE}({ESCAPE}?)", r"\1", piece)
            tokens += self._known([self._controls[piece]]) if i % 2 else self.encode_text(as_given)
        return tokens

    def _encode(self, text: str, *, controls: bool = True) -> list[int]:
        return self._known(
            self._ids(text, add_special_tokens=False, split_special_tokens=not controls)
        )

    def _ids(self, text: str, **options: bool) -> list[int]:
        """One thread at a time, since transformers keeps a call's options in the tokenizer."""
        with self._encoding:
            return self._inner.encode(text, **options)

    def _known(self, tokens: list[int]) -> list[int]:
        """Past the embedding, MLX reads whatever lies in memory."""
        size = self._source.vocabulary_size
        if size and (highest := max(tokens, default=0)) >= size:
            raise InputError(
                f"The token {self._inner.convert_ids_to_tokens(highest)!r} has id {highest}, but "
                f"{self._source.name} has embeddings for only {size} tokens. Use the model's own "
                "tokenizer and template, or resize its embeddings."
            )
        return tokens


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(patterns) or '(?!)'})")
