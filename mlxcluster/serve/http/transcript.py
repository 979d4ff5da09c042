"""Tokens to text as they come: never half a character, and never the start of a stop string."""

import functools
from collections.abc import Sequence

from mlxcluster.lm import Tokenizer
from mlxcluster.lm.replies import Piece, ReplyParser

_UNFINISHED = "\ufffd"  # What a decoder makes of a character's first bytes.


class Transcript:
    """A token's text can depend on the one before, so each is decoded in a short window.

    `before` is the end of a prompt that the text continues with no break. With no `parser`, all
    the text is content. Stop strings are looked for in the content alone.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        before: Sequence[int] = (),
        parser: ReplyParser | None = None,
    ) -> None:
        self.stopped = False
        self.stop: str | None = None  # The stop string that ended it.
        self._parser = parser
        self._spell = functools.partial(tokenizer.spell, kept=parser.markers if parser else ())
        self._stops = stops
        self._window = list(before)
        self._old_tokens = len(before)
        self._shown_chars = len(self._spell(before))
        self._held = ""

    def add(self, token: int | None, *, is_last: bool = False) -> list[Piece]:
        """What is now certain."""
        text = self._decode(token, is_last)
        parsed = [Piece("content", text)]
        if self._parser:
            parsed = self._parser.feed(text, is_last=is_last)
        is_over = bool(self._parser and self._parser.is_over)
        pieces = []
        for piece in parsed:
            if piece.kind == "content":
                pieces.append(self._up_to_stop(piece.text))
            else:
                pieces += [self._release(), piece]
            if self.stop:
                break
        if is_last or is_over:
            pieces.append(self._release())
        self.stopped = is_over or self.stop is not None
        return [piece for piece in pieces if piece.text]

    def _decode(self, token: int | None, is_last: bool) -> str:
        if token is not None:
            self._window.append(token)
        text = self._spell(self._window)
        whole = text if is_last else text.rstrip(_UNFINISHED)
        new = whole[self._shown_chars :]
        self._shown_chars += len(new)
        if new and whole == text:
            self._window = self._window[self._old_tokens :]
            self._old_tokens = len(self._window)
            self._shown_chars = len(self._spell(self._window))
        return new

    def _up_to_stop(self, new: str) -> Piece:
        text = self._release().text + new
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stop = min(found)
            return Piece("content", text[:end])
        may_stop = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        certain = next(may_stop, len(text))
        self._held = text[certain:]
        return Piece("content", text[:certain])

    def _release(self) -> Piece:
        held, self._held = self._held, ""
        return Piece("content", held)
