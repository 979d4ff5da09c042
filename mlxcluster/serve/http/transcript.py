"""Tokens to text as they come: never half a character, and never the start of a stop string."""

from collections.abc import Sequence

from mlxcluster.lm import Tokenizer

_UNFINISHED = "\ufffd"  # What a decoder makes of a character's first bytes.


class Transcript:
    """A token's text can depend on the one before, so each is decoded in a short window.

    `before` is the end of a prompt that the text continues with no break.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), before: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        self._spell = tokenizer.spell
        self._stops = stops
        self._window = list(before)
        self._old_tokens = len(before)
        self._shown_chars = len(self._spell(before))
        self._held = ""

    def add(self, token: int | None, *, is_last: bool = False) -> str:
        """The text that is now certain."""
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
        return self._up_to_stop(self._held + new, is_last)

    def _up_to_stop(self, text: str, is_last: bool) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        may_stop = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        certain = len(text) if is_last else next(may_stop, len(text))
        self._held = text[certain:]
        return text[:certain]
