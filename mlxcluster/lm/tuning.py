"""Which tensors train: a LoRA adapter, or all the weights.

Either way they are float32 and live outside the network, which is bound to them, in its
compute dtype, before each use. The reference policy is then just another set of tensors.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Array, Arrays, Backend, Host, Params
from mlxcluster.arrays.random import Stream
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import Adapter, Linears, load_adapter, place, save_adapter
from mlxcluster.lm.backend import ModelBackend, adaptable
from mlxcluster.lm.source import ModelSource


class Tuning(Protocol):
    def initial(self, seed: int) -> Params:
        """The trainable tensors at step 0. Ask before the first `bind`."""

    def bind(self, params: Params) -> None:
        """Compute with these from now on. They may be only some of the blocks'."""

    def save(self, params: Params, folder: Path) -> None:
        """Write what mlx-lm and transformers or PEFT load as it stands."""

    def load(self, folder: Path) -> Params: ...


class LoraTensors:
    """LoRA (Hu et al., 2021) on the linear layers of the last blocks, started as in PEFT.

    An adapter that came with the model stays as frozen extra ranks. Unlike fusing, that is
    exact in bfloat16 and on a quantized base, and what is saved holds both stages.
    """

    def __init__(
        self,
        linears: Linears,
        xp: Arrays,
        source: ModelSource,
        rank: int,
        alpha: float,
        layers: int | None = None,
    ) -> None:
        self._xp = xp
        self._source = source
        self._rank = rank
        self._scale = alpha / rank
        self._linears = linears
        if not self._linears:
            raise InputError(f"{source.name} has no linear layer for LoRA. Pass --lora-rank 0.")
        first = max(place(path)[0] for path in linears) + 1 - layers if layers else 0
        self._trained = {path: x for path, x in linears.items() if place(path)[0] >= first}
        self._frozen: dict[str, tuple[Array, Array]] = {}
        if source.adapter:
            old = load_adapter(source.adapter, source, self._linears)
            for path, (inputs, outputs) in self._linears.items():
                nothing = np.zeros((old.rank, inputs)), np.zeros((outputs, old.rank))
                down, up = old.pairs.get(path, nothing)
                self._frozen[path] = xp.asarray(down), xp.asarray(up * (old.scale / self._scale))

    def initial(self, seed: int) -> Params:
        params: Params = {}
        for path, (inputs, outputs) in self._trained.items():
            down = (Stream(seed, "lora", path).uniform(self._rank, inputs) * 2 - 1) / inputs**0.5
            params |= self._named(path, down, np.zeros((outputs, self._rank)))
        return params

    def save(self, params: Params, folder: Path) -> None:
        pairs = {}
        for path in self._frozen or self._trained:
            down, up = self._pair(params, path)
            pairs[path] = self._xp.to_host(down), self._xp.to_host(up)
        adapter = Adapter(pairs, down.shape[0], self._scale)
        save_adapter(adapter, self._source, folder / "adapters")

    def load(self, folder: Path) -> Params:
        params: Params = {}
        saved = load_adapter(folder / "adapters", self._source, self._linears)
        for path in self._trained:
            down, up = saved.pairs[path]
            params |= self._named(path, down[-self._rank :], up[:, -self._rank :])
        return params

    def _named(self, path: str, down: Host, up: Host) -> Params:
        down, up = self._xp.asarray(down), self._xp.asarray(up)
        return {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}

    def _pair(self, params: Params, path: str) -> tuple[Array, Array]:
        if path in self._trained:
            down, up = params[f"{path}.lora_A.weight"], params[f"{path}.lora_B.weight"]
        else:  # An adapter has one rank throughout.
            inputs, outputs = self._linears[path]
            down, up = self._xp.zeros((self._rank, inputs)), self._xp.zeros((outputs, self._rank))
        if self._frozen:
            old_down, old_up = self._frozen[path]
            return self._xp.concat([old_down, down], 0), self._xp.concat([old_up, up], 1)
        return down, up


class Lora(LoraTensors):
    def __init__(
        self,
        network: ModelBackend,
        xp: Backend,
        source: ModelSource,
        dtype: str,
        rank: int,
        alpha: float,
        layers: int | None = None,
    ) -> None:
        super().__init__(adaptable(network), xp, source, rank, alpha, layers)
        self._network = network
        self._dtype = dtype
        self._set({}, (path for path in self._frozen if path not in self._trained))

    def bind(self, params: Params) -> None:
        self._set(params, (path for path in self._trained if f"{path}.lora_A.weight" in params))

    def _set(self, params: Params, paths: Iterable[str]) -> None:
        for path in paths:
            down, up = self._pair(params, path)
            down, up = (self._xp.astype(x, self._dtype) for x in (down, up * self._scale))
            self._network.set_lora(path, down, up)
