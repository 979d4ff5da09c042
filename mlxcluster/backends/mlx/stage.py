"""Calling an mlx-lm model, with its blocks cut and perhaps with our attention."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models import base, cache

from mlxcluster.backends.mlx.corrections import rope_switch
from mlxcluster.backends.mlx.patching import wrap
from mlxcluster.inference.attention import Attend
from mlxcluster.inference.states import State, with_stand_ins
from mlxcluster.lm.cut import Cut
from mlxcluster.lm.weights import ModelBackend


@dataclass
class _Mask:
    """Takes a mask's way to mlx-lm's attention helper. A model that looks into it fails."""

    attention: Attend
    window: int | None


@dataclass
class _NoCache:
    """In place of a layer's KV cache, since our attention keeps the keys."""

    attention: Attend
    window: int | None
    offset: Array

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Array, Array]:
        return keys, values

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return _Mask(self.attention, window_size or self.window)


class Library:
    def __init__(self, model: ModelBackend, xp: Backend, cut: Cut) -> None:
        self._model, self._xp, self._is_training = model.library, xp, False
        self.rope_switch = rope_switch(self._model)
        for number, layer in enumerate(model.layers):
            wrap(layer, functools.partial(cut.call, number))
        for name in {kind.__module__ for m in self._model.modules() for kind in type(m).__mro__}:
            names = vars(sys.modules[name])
            if names.get("scaled_dot_product_attention") is base.scaled_dot_product_attention:
                names["scaled_dot_product_attention"] = _attend

    def new_state(self, *, our_attention: bool) -> State:
        return cache.make_prompt_cache(self._model)

    def __call__(
        self,
        tokens_bt: Array,
        starts_b: Host | None = None,
        attention: Attend | None = None,
        state: State = None,
        *,
        training: bool | None = None,
    ) -> Array:
        if training is not None:
            self._set_training(training)
        if state is None or starts_b is None:
            return self._model(tokens_bt)
        keeps_nothing = attention and all(map(_is_plain, state))
        caches = list(state) if keeps_nothing else with_stand_ins(state)
        offset = indices(self._xp, starts_b)
        for i, layer in enumerate(caches):
            is_plain = _is_plain(layer)
            if attention and is_plain:
                caches[i] = _NoCache(attention, getattr(layer, "max_size", None), offset)
            elif is_plain and layer.empty() and starts_b.any():  # Another stage's. GPT-2 reads it.
                layer.offset = int(starts_b[0])
        return self._model(tokens_bt, cache=caches)

    def _set_training(self, training: bool) -> None:
        """Outside training mode, some models pick Metal kernels that have no gradient."""
        if training != self._is_training:
            self._is_training = training
            self._model.train(training)
            for layer in self._model.modules():
                if isinstance(layer, nn.Dropout):
                    layer.eval()


def _is_plain(layer: Any) -> bool:
    """Whether our attention can take the place of this cache."""
    return type(layer) is cache.KVCache or (type(layer) is cache.RotatingKVCache and not layer.keep)


def _attend(
    queries: Array,
    keys: Array,
    values: Array,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Array | None = None,
) -> Array:
    if not isinstance(mask, _Mask):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    return mx.swapaxes(mask.attention(queries, keys, values, scale, mask.window, sinks), 1, 2)
