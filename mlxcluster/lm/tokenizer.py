"""Between users' text and a model's tokens."""

import functools
import logging
import os
import re
from collections.abc import Sequence

import jinja2

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.source import ModelSource

Chat = Sequence[dict[str, str]]

ELLIPSIS = " [...] "
# Unicode sets this character aside for a program's internal use.
_MARK = "\ufdd0"
LONGEST_TOKEN_CHARS = 32
# Byte-level vocabularies spell the bytes that do not print as characters from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))
}


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        # Without torch, transformers warns on import that it can only tokenize.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        logging.getLogger("transformers").setLevel(logging.ERROR)
        try:
            self._inner = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:  # transformers raises every kind of error for a bad folder.
            raise InputError(
                f"{source.name}'s tokenizer does not load: {first_line(error)}."
            ) from error
        if not self._encode("text"):
            raise InputError(f"{source.name} has no tokenizer files. Copy them into its folder.")
        self.end_tokens = frozenset((source.end_tokens | {self._inner.eos_token_id}) - {None})
        added = self._inner.added_tokens_decoder
        self._controls = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def decode(self, tokens: Sequence[int], *, show_controls: bool = False) -> str:
        if not show_controls and tokens and tokens[-1] in self.end_tokens:
            tokens = tokens[:-1]
        return self._inner.decode(list(tokens), skip_special_tokens=not show_controls)

    def spell(self, tokens: Sequence[int]) -> str:
        """The text with no tidying of spaces, so that more tokens only ever add to it."""
        return self._inner.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self._inner.convert_ids_to_tokens(token) or ""
        if found := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(found[1])
        text = self._inner.convert_tokens_to_string([piece])
        if "\ufffd" in text and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        return (piece.replace("\u2581", " ") if "\u2581" in piece else text).encode()

    def encode_document(self, text: str) -> list[int]:
        """As transformers does it: with the start token, and with control tokens obeyed."""
        return self._inner.encode(text)

    def encode_chat(self, chat: Chat) -> list[int]:
        """The tokens after which the assistant speaks. `<|im_end|>` in a message stays text."""
        if not self._inner.chat_template:
            text = "\n\n".join(message["content"] for message in chat)
            return self._inner.encode(text, split_special_tokens=True)
        if not any(self._control.search(message["content"]) for message in chat):
            return self._encode(self._render(chat))

        def defuse(text: str) -> str:
            return self._control.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)

        rendered = self._render([{**m, "content": defuse(m["content"])} for m in chat])
        tokens: list[int] = []
        for i, piece in enumerate(self._control.split(rendered)):
            as_text = piece.replace(_MARK, "")
            tokens += [self._controls[piece]] if i % 2 else self._encode(as_text, controls=False)
        return tokens

    def encode_within(self, chat: Chat, limit: int) -> tuple[list[int] | None, bool]:
        """At most `limit` tokens, and whether the chat had to be cut for that.

        The cut is from the middle of the longest message, since instructions stand at either
        end. None if even that is not enough.
        """
        longest = max(range(len(chat)), key=lambda i: len(chat[i]["content"]))
        text, most_chars = chat[longest]["content"], limit * LONGEST_TOKEN_CHARS
        if len(text) <= most_chars and len(whole := self.encode_chat(chat)) <= limit:
            return whole, False
        best, fits, too_long = None, 0, min(len(text), most_chars) // 2 + 1
        while too_long - fits > 1:
            kept = (fits + too_long) // 2
            cut = {**chat[longest], "content": text[:kept] + ELLIPSIS + text[-kept:]}
            tokens = self.encode_chat([*chat[:longest], cut, *chat[longest + 1 :]])
            best, fits, too_long = (
                (tokens, kept, too_long) if len(tokens) <= limit else (best, fits, kept)
            )
        return best, True

    def encode_reply(self, text: str) -> list[int]:
        """The tokens that follow `encode_chat`'s when the assistant says this and stops."""
        text = text if self._inner.chat_template else f" {text}"
        return [*self._encode(text, controls=False), self._end_of_turn]

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text, controls=False)

    @functools.cached_property
    def _end_of_turn(self) -> int:
        """The template's, which need not be the tokenizer's end token."""
        if self._inner.chat_template:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            closing = self._encode(self._render(chat).partition(_MARK)[2])
            if ends := [token for token in closing if token in self.end_tokens]:
                return ends[0]
        return self._inner.eos_token_id or min(self.end_tokens)

    def _encode(self, text: str, *, controls: bool = True) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False, split_special_tokens=not controls)

    def _render(self, chat: Chat) -> str:
        try:
            return self._inner.apply_chat_template(
                list(chat), add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            if len(chat) < 2 or chat[0]["role"] != "system":
                raise InputError(f"the model's chat template refuses it ({error})") from error
        # Some templates (Gemma 2's) have no system role, so its text opens the first turn.
        system, first, *rest = chat
        return self._render(
            [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        )
