"""Full fine-tuning: the `Tuning` in which every weight trains."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.flat import Flat
from mlxcluster.lm.adapters import fused_tensors
from mlxcluster.lm.lora_targets import Layers
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.weights import ModelBackend


class Fetched(Mapping[str, Array]):
    """Tensors that are read when they are asked for, since all of them may not fit in memory."""

    def __init__(self, names: Collection[str], fetch: Callable[[str], Host], xp: Backend) -> None:
        self._names, self._fetch, self._xp = names, fetch, xp

    def __getitem__(self, name: str) -> Array:
        return self._xp.asarray(self._fetch(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class AllWeights:
    """An adapter that came with the model is fused first."""

    def __init__(self, model: ModelBackend, xp: Backend, dtype: str) -> None:
        self._model, self._xp, self._dtype = model, xp, dtype
        self.shapes: Mapping[str, tuple[int, ...]] = model.shapes
        model.unset_weights(model.shapes)  # Or they would be held twice.

    def initial(self, seed: int) -> Fetched:
        read = fused_weights(self._model.files, self._model.lora.layers)
        return Fetched(self.shapes, read, self._xp)

    def bind(self, params: Params) -> None:
        self._model.set_weights({n: self._xp.astype(w, self._dtype) for n, w in params.items()})

    def scaled(self, tensors: Flat) -> Flat:
        return tensors

    def bind_scaled(self, scaled: Params) -> None:
        self.bind(scaled)

    def unbind(self) -> None:
        self._model.unset_weights(self.shapes)

    def save(self, params: Mapping[str, Array], folder: Path) -> None:
        self._model.files.save(params, lambda name: self._xp.to_host(params[name]), folder)

    def load(self, folder: Path) -> Fetched:
        return Fetched(self.shapes, self._model.read_checkpoint(folder), self._xp)


def fused_weights(files: ModelFiles, layers: Layers) -> Callable[[str], Host]:
    """Reads a weight from the files, and adds the model's adapter to it in float32."""
    fused = fused_tensors(files, layers)
    return lambda name: fused[name].load() if name in fused else files.read(name)
