"""The KV cache of one sequence that is being served.

Unlike all other arrays of ours these are written in place, so they cannot be differentiated.
"""

from typing import NamedTuple

from mlxcluster.arrays import Array, Backend, Params

GROWTH_TOKENS = 64


def room_for(tokens: int) -> int:
    return -(-tokens // GROWTH_TOKENS) * GROWTH_TOKENS


class History:
    """For each mixer, an array of (1, head, position, feature)."""

    def __init__(self, xp: Backend) -> None:
        self._xp = xp
        self._held: Params = {}

    def write(self, mixer: str, new: Array, start: int) -> Array:
        """All that the mixer has written up to here, followed by unused room."""
        end, held = start + new.shape[2], self._held.get(mixer)
        if held is None or held.shape[2] < end:
            _, heads, _, features = new.shape
            grown = self._xp.zeros((1, heads, room_for(end), features), self._xp.dtype(new))
            if held is not None:
                grown[:, :, :start] = held[:, :, :start]
            held = self._held[mixer] = grown
        held[:, :, start:end] = new
        return held

    def prefix(self, length: int) -> "History":
        copy = History(self._xp)
        for mixer, held in self._held.items():
            copy.write(mixer, held[:, :, :length], 0)
        return copy


class Span(NamedTuple):
    """The `rows` of a batch that are the positions `start` to `end` of one sequence."""

    history: History
    rows: slice
    start: int
    end: int
