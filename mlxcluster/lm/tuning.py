"""Which tensors train: a LoRA adapter, or all the weights.

Either way they are float32 and live outside the model, which is bound to them, in its
compute dtype, before each use. The reference policy is then just another set of tensors.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.flat import Flat
from mlxcluster.arrays.random import Stream
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import Adapter, load_adapter, pair_shapes, save_adapter
from mlxcluster.lm.all_weights import AllWeights
from mlxcluster.lm.lora_targets import Layers, place, trained_layers
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import ModelBackend


class Tuning(Protocol):
    shapes: Mapping[str, tuple[int, ...]]  # Of all trainable tensors, whichever blocks are loaded.

    def initial(self, seed: int) -> Mapping[str, Array]:
        """Their values at step 0."""

    def bind(self, params: Params) -> None:
        """Compute with these from now on. They may be only some of the blocks'."""

    def scaled(self, tensors: Flat) -> Flat:
        """Each times the constant by which the model multiplies it."""

    def bind_scaled(self, scaled: Params) -> None:
        """As `bind`, for what `scaled` gave."""

    def unbind(self) -> None:
        """Free the memory that binding took. Nothing may be computed until the next `bind`."""

    def save(self, params: Mapping[str, Array], folder: Path) -> None:
        """Write what mlx-lm and transformers or PEFT load as it stands."""

    def load(self, folder: Path) -> Mapping[str, Array]: ...


class Lora:
    """LoRA (Hu et al., 2021) on the chosen layers of the last blocks, started as in PEFT.

    An adapter that came with the model stays as frozen extra ranks. Unlike fusing, that is
    exact in bfloat16 and on a quantized base, and what is saved holds both stages.
    """

    def __init__(
        self,
        model: ModelBackend,
        xp: Backend,
        source: ModelSource,
        dtype: str,
        settings: ModelSettings,
    ) -> None:
        self._model, self._xp, self._source, self._dtype = model, xp, source, dtype
        self._rank, self._scale = settings.lora_rank, settings.lora_alpha / settings.lora_rank
        self._layers = layers = model.lora.layers
        self._trained = trained_layers(
            layers, settings.lora_targets, settings.lora_layers, source.name
        )
        self.shapes: Mapping[str, tuple[int, ...]] = {
            f"{path}.lora_{factor}.weight": shape
            for path, layer in self._trained.items()
            for factor, shape in zip("AB", pair_shapes(layer, self._rank), strict=True)
        }
        self._frozen: dict[str, tuple[Array, Array]] = {}  # With their scale in them.
        if source.adapter:
            old = load_adapter(source.adapter, source, layers)
            for path in _covering([*old.pairs, *self._trained], layers):
                down, up = old.pairs.get(path) or map(np.zeros, pair_shapes(layers[path], old.rank))
                self._frozen[path] = xp.asarray(down), xp.asarray(up * old.scale)
        self._set({}, (path for path in self._frozen if path not in self._trained))

    def initial(self, seed: int) -> Params:
        params: Params = {}
        for path, layer in self._trained.items():
            down_shape, up_shape = pair_shapes(layer, self._rank)
            down = (Stream(seed, "lora", path).uniform(*down_shape) * 2 - 1) / layer[-2] ** 0.5
            params |= self._named(path, down, np.zeros(up_shape))
        return params

    def bind(self, params: Params) -> None:
        if isinstance(params, Flat):
            scaled = self.scaled(params).map(lambda x: self._xp.astype(x, self._dtype))
            return self.bind_scaled(dict(scaled))
        self.bind_scaled({n: x * self._scale if _is_up(n) else x for n, x in params.items()})

    def scaled(self, tensors: Flat) -> Flat:
        return tensors.map(operator.mul, self._scales)

    def bind_scaled(self, scaled: Params) -> None:
        self._set(scaled, (path for path in self._trained if f"{path}.lora_A.weight" in scaled))

    def unbind(self) -> None:
        """An adapter is small."""

    @functools.cached_property
    def _scales(self) -> Flat:
        scales = {name: self._scale if _is_up(name) else 1.0 for name in self.shapes}
        return Flat.full(self._xp, self.shapes, scales)

    def _set(self, scaled: Params, paths: Iterable[str]) -> None:
        for path in paths:
            down, up = (self._xp.astype(x, self._dtype) for x in self._pair(scaled, path))
            self._model.lora.set(path, down, up)

    def save(self, params: Mapping[str, Array], folder: Path) -> None:
        pairs = {}
        for path in self._frozen or self._trained:
            down, up = self._pair(params, path, 1 / self._scale)
            pairs[path] = self._xp.to_host(down), self._xp.to_host(up)
        adapter = Adapter(pairs, down.shape[-2], self._scale)
        save_adapter(adapter, self._source, self._layers, folder / "adapters")

    def load(self, folder: Path) -> Params:
        params: Params = {}
        saved = load_adapter(folder / "adapters", self._source, self._layers)
        for path in self._trained:
            if path not in saved.pairs:
                raise InputError(
                    f"{folder} has no LoRA on {path}. Resume on the --backend that wrote it."
                )
            down, up = saved.pairs[path]
            params |= self._named(path, down[..., -self._rank :, :], up[..., -self._rank :])
        return params

    def _named(self, path: str, down: Host, up: Host) -> Params:
        down, up = self._xp.asarray(down), self._xp.asarray(up)
        return {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}

    def _pair(
        self, params: Mapping[str, Array], path: str, frozen_scale: float = 1.0
    ) -> tuple[Array, Array]:
        if path in self._trained:
            down, up = params[f"{path}.lora_A.weight"], params[f"{path}.lora_B.weight"]
        else:  # An adapter has one rank throughout.
            down, up = map(self._xp.zeros, pair_shapes(self._layers[path], self._rank))
        if self._frozen:
            old_down, old_up = self._frozen[path]
            old_up = old_up if frozen_scale == 1 else old_up * frozen_scale
            return self._xp.concat([old_down, down], -2), self._xp.concat([old_up, up], -1)
        return down, up


def _is_up(name: str) -> bool:
    return name.endswith(".lora_B.weight")


def _covering(paths: Sequence[str], layers: Layers) -> list[str]:
    """With those that an adapter's config would imply: the same layers, to the last block."""
    first = min(place(path)[0] for path in paths)
    names = {place(path)[1] for path in paths}
    return [path for path in layers if place(path)[0] >= first and place(path)[1] in names]


def check_tunable(source: ModelSource, settings: ModelSettings) -> None:
    if source.quantize and not settings.lora_rank:
        raise InputError(
            f"{source.reference} was trained on a {source.quantize}-bit base, which needs a "
            "--lora-rank above 0. To train all of the unquantized weights, pass --quantize none."
        )
    if source.is_mlx_quantized and not settings.lora_rank:
        raise InputError(f"{source.name} is quantized, so it needs a --lora-rank above 0.")


def make_tuning(
    model: ModelBackend, source: ModelSource, settings: ModelSettings, xp: Backend, dtype: str
) -> Tuning:
    if settings.lora_rank:
        return Lora(model, xp, source, dtype, settings)
    return AllWeights(model, xp, dtype)
