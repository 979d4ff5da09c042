"""What a scheduler asks of the stages in one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """A sequence's share of a batch."""

    sequence: int
    start: int
    tokens: int
    predicts: bool  # Whether the logits after its last token are wanted.
    adapted: bool = True  # Whether the adapter applies, if there is one.


class Change(NamedTuple):
    """A sequence starts with another's first tokens or, with no source, is forgotten."""

    sequence: int
    source: int | None = None
    tokens: int = 0


class Batch(NamedTuple):
    tokens: Any  # The pieces', end to end: a list, or an array on the device.
    pieces: Sequence[Piece]
    changes: Sequence[Change] = ()
