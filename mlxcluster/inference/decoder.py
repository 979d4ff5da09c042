"""`Decoder`: what inference needs of a model's layers."""

import enum
from typing import Protocol

from mlxcluster.arrays import Array, Backend, Host
from mlxcluster.inference.attention import Attend
from mlxcluster.inference.states import State


class Caching(enum.Enum):
    """How a stage remembers earlier tokens, from the fastest way to the one that always works."""

    PACKED = "our attention"  # Any tokens side by side, each as a row of its own.
    HYBRID = "our attention, and the library's recurrent states"  # A row for each sequence.
    LIBRARY = "the library's cache"  # Only sequences of one length share a batch.
    # For a cache that continues a sequence only by one token. Training does without it.
    STEPWISE = "the library's cache, a token at a time"
    NONE = "no cache"  # Each call reads its sequences again from the start.

    @property
    def uses_slots(self) -> bool:
        return self in (Caching.PACKED, Caching.HYBRID)

    @property
    def rereads_to_train(self) -> bool:
        return self in (Caching.STEPWISE, Caching.NONE)


class Decoder(Protocol):
    """Some consecutive layers of a model: a `Stage`, or the CPU decoder in place of one."""

    xp: Backend
    caching: Caching

    def run(
        self,
        tokens_bt: Array,
        starts_b: Host | Array,
        x_nd: Array | None,
        attention: Attend | None,
        state: State,
    ) -> tuple[Array, State]:
        """The output for each token, and the state after them. `x_nd` is the last stage's."""

    def logits(self, hidden_nd: Array) -> Array: ...

    def gate_lora(self, weights_na: Array | None) -> None:
        """Scale each adapter's part by a weight for each token, or by one for all."""
