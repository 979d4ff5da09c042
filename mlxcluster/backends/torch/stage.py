"""Calling a transformers model, with its blocks cut and perhaps with our attention."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from transformers import cache_utils

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.backends.torch.quantized import PackedWeight
from mlxcluster.inference.attention import Attend
from mlxcluster.inference.states import State, arrays_in, with_stand_ins
from mlxcluster.lm.cut import Cut
from mlxcluster.lm.weights import ModelBackend

_OURS = "mlxcluster"
# For a pass in which no block runs. Making its mask would wait for the device.
_MASKLESS = "mlxcluster-maskless"
# The name depends on the architecture and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN_CACHES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# What some models ask of attention beyond a scale and sinks.
_UNSUPPORTED = ("softcap", "position_bias", "alibi", "indices", "block_indices")


class _Pass(NamedTuple):
    attention: Attend
    cut: Cut
    plain_masks: set[tuple[Any, int | None]]  # Those of this model that `_mask` has checked.


_current: ContextVar[_Pass] = ContextVar("pass")


@dataclass
class _Mask:
    """Takes a mask's way to `_attend`. A model that looks into it fails."""

    window: int | None
    is_plain: bool = True  # Some models make masks that no layer uses.


class _NoCache(cache_utils.DynamicLayer):  # type: ignore[misc]
    """In place of a layer's KV cache, since our attention keeps the keys."""

    def update(self, keys: Array, values: Array, *_: Any, **__: Any) -> tuple[Array, Array]:
        return keys, values

    def get_seq_length(self) -> int:
        if _current.get().cut.is_in_block:
            raise NotImplementedError("a layer takes its position from the cache")
        return 0


class Library:
    def __init__(self, model: ModelBackend, xp: Backend, cut: Cut) -> None:
        self._model, self._xp, self._cut = model.library, xp, cut
        self._config = self._model.config
        if xp.device.startswith("mps"):  # Its fused kernels can be wrong. See attention.py.
            self._config._attn_implementation = "eager"
        for number, layer in enumerate(model.layers):
            layer.forward = functools.partial(cut.call, number, layer.forward)
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = next((x for x in _CACHE_NAMES if x in self._arguments), None)
        self._blocks, self._is_stateless = model.layers, False
        self._plain_masks: set[tuple[Any, int | None]] = set()
        self.rope_switch = model.files.source.rope_switch

    def new_state(self, *, our_attention: bool) -> State:
        cache = transformers.DynamicCache(config=self._config)
        if our_attention:
            cache.layers = [_NoCache() if type(x) in _PLAIN_CACHES else x for x in cache.layers]
        return cache

    def __call__(
        self,
        tokens_bt: Array,
        starts_b: Host | None = None,
        attention: Attend | None = None,
        state: State = None,
        *,
        training: bool | None = None,
    ) -> Array:
        if state is None or starts_b is None:
            with self._implementing(_MASKLESS if training is None else None):
                return self._model(tokens_bt.long(), use_cache=False).logits
        if not self._cache_name:
            raise NotImplementedError("the model would ignore a cache")
        given = {self._cache_name: state}
        if "position_ids" in self._arguments:
            steps_t = torch.arange(tokens_bt.shape[1], device=tokens_bt.device)
            given["position_ids"] = indices(self._xp, starts_b)[:, None] + steps_t
        elif any(isinstance(layer, _NoCache) for layer in state.layers):
            raise NotImplementedError("the model takes its positions from the cache")
        layers = state.layers
        state.layers = with_stand_ins(layers)
        try:
            with self._attending(attention), _keeping_for_backward(arrays_in(layers)):
                return self._model(tokens_bt.long(), use_cache=True, **given).logits
        finally:
            state.layers = layers
            self._require_stateless()

    def _require_stateless(self) -> None:
        """RecurrentGemma's layers hold a state themselves, which all sequences would share."""
        if self._is_stateless:
            return
        if any(_holds_a_state(module) for block in self._blocks for module in block.modules()):
            raise NotImplementedError("a layer keeps a state outside the cache")
        self._is_stateless = True

    @contextlib.contextmanager
    def _attending(self, attention: Attend | None) -> Iterator[None]:
        if attention is None:
            yield
            return
        token = _current.set(_Pass(attention, self._cut, self._plain_masks))
        try:
            with self._implementing(_OURS):
                yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def _implementing(self, attention: str | None) -> Iterator[None]:
        usual = self._config._attn_implementation
        self._config._attn_implementation = attention or usual
        try:
            yield
        finally:
            self._config._attn_implementation = usual


def _holds_a_state(module: Any) -> bool:
    return any(torch.is_tensor(x) and "state" in name for name, x in vars(module).items())


def _keeping_for_backward(arrays: list[Array]) -> contextlib.AbstractContextManager[Any]:
    """Recurrent layers overwrite their state, whose old value the backward pass needs."""
    if not (arrays and torch.is_grad_enabled()):
        return contextlib.nullcontext()
    overwritten = {x.untyped_storage().data_ptr() for x in arrays}

    def keep(x: Array) -> Array:
        if isinstance(x, PackedWeight):  # It has no storage.
            return x
        return x.detach().clone() if x.untyped_storage().data_ptr() in overwritten else x.detach()

    return torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)


def _mask(mask_function: Callable[..., Array], local_size: int | None = None, **_: Any) -> _Mask:
    """A plain mask is causal, and perhaps slides."""
    checked, kind = _current.get().plain_masks, (mask_function.__code__, local_size)
    if kind in checked:
        return _Mask(local_size)
    size = local_size or 2
    queries, keys = torch.tensor([[size], [size + 1]]), torch.arange(size + 3)
    zero, age = torch.tensor(0), queries - keys
    expected = (age >= 0) & (age < (local_size or len(keys)))
    if not torch.equal(mask_function(zero, zero, queries, keys), expected):
        return _Mask(local_size, is_plain=False)
    checked.add(kind)
    return _Mask(local_size)


def _attend(
    module: Any, query: Array, key: Array, value: Array, attention_mask: _Mask, **given: Any
) -> tuple[Array, None]:
    if not attention_mask.is_plain or any(given.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("attention is of another kind")
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    attention = _current.get().attention
    return attention(query, key, value, scale, attention_mask.window, given.get("s_aux")), None


transformers.AttentionInterface.register(_OURS, _attend)
transformers.AttentionMaskInterface.register(_OURS, _mask)
