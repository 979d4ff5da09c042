"""What a scheduler asks of the stages in one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """A sequence's share of a batch."""

    sequence: int
    start: int
    tokens: int
    predicts: bool  # Whether the logits after its last token are wanted.
    adapter: int = 1  # One of `Runner.adapters`, or 0 for none.
    scored: bool = False  # Whether the logits after its other tokens are wanted too.

    @property
    def outputs(self) -> int:
        """How many of its last rows go to the head."""
        return self.tokens if self.scored else int(self.predicts)


class Change(NamedTuple):
    """A sequence starts with another's first tokens or, with no source, is forgotten."""

    sequence: int
    source: int | None = None
    tokens: int = 0


class Batch(NamedTuple):
    tokens: Any  # The pieces', end to end: a list, or an array on the device.
    pieces: Sequence[Piece]
    changes: Sequence[Change] = ()
