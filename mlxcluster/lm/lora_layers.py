"""The layers of a library's model that take LoRA. `backends/*/lora.py` finds and adapts them."""

import abc
import contextlib
from collections.abc import Iterator

from mlxcluster.arrays import Array
from mlxcluster.lm.lora_targets import Layers, can_take_lora


class LoraGate:
    """Scales LoRA's part token by token, so that one batch can hold the base model's too.

    Several adapters lie side by side along the rank, in equal parts. Each has a column of weights.
    """

    weights_na: Array | None = None

    def __call__(self, x: Array, tokens: Array | None = None) -> Array:
        """`x` holds the n tokens in order along its leading axes, or else those at `tokens`."""
        if self.weights_na is None:
            return x
        if self.weights_na.shape[0] == 1:  # One for all.
            return gated(x, self.weights_na)
        return gated(x, self.weights_na if tokens is None else self.weights_na[tokens])


def gated(x: Array, weights_na: Array) -> Array:
    x_nar = x.reshape(-1, weights_na.shape[1], x.shape[-1] // weights_na.shape[1])
    return (x_nar * weights_na[:, :, None]).reshape(x.shape)


class LoraLayers(abc.ABC):
    def __init__(self) -> None:
        self.gate = LoraGate()
        # Inputs and outputs of every linear layer, by path.
        self.linears: dict[str, tuple[int, int]] = {}
        # The number, inputs and outputs of each projection of routed experts, by path.
        self.experts: dict[str, tuple[int, int, int]] = {}

    @property
    def layers(self) -> Layers:
        """All those that can take LoRA."""
        layers: Layers = {**self.linears, **self.experts}
        return {path: shape for path, shape in layers.items() if can_take_lora(path)}

    @contextlib.contextmanager
    def merged(self) -> Iterator[None]:
        """Meanwhile each adapted linear layer is one product, with a copy of its float32 weight."""
        try:
            for path in self.linears:
                self._merge(path, merged=True)
            yield
        finally:
            for path in self.linears:
                self._merge(path, merged=False)

    @abc.abstractmethod
    def _merge(self, path: str, *, merged: bool) -> None: ...

    @abc.abstractmethod
    def set(self, path: str, down: Array, up: Array) -> None:
        """From now on that layer adds `x @ down.T @ up.T`, differentiably."""
