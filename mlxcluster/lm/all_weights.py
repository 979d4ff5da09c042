"""Full fine-tuning: the `Tuning` in which every weight trains."""

from collections.abc import Callable
from pathlib import Path

from mlxcluster.arrays import Backend, Host, Params
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.lora_targets import Layers
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.weights import ModelBackend


class AllWeights:
    """An adapter that came with the model is fused first."""

    def __init__(self, model: ModelBackend, xp: Backend, dtype: str) -> None:
        self._model = model
        self._xp = xp
        self._dtype = dtype

    def initial(self, seed: int) -> Params:
        self._model.unset_weights(self._model.shapes)  # Or they would be held twice.
        return self._fetch_all(fused_weights(self._model.files, self._model.lora.layers))

    def bind(self, params: Params) -> None:
        self._model.set_weights({n: self._xp.astype(w, self._dtype) for n, w in params.items()})

    def save(self, params: Params, folder: Path) -> None:
        self._model.files.save(params, lambda name: self._xp.to_host(params[name]), folder)

    def load(self, folder: Path) -> Params:
        return self._fetch_all(self._model.read_checkpoint(folder))

    def _fetch_all(self, fetch: Callable[[str], Host]) -> Params:
        return {name: self._xp.asarray(fetch(name)) for name in self._model.shapes}


def fused_weights(files: ModelFiles, layers: Layers) -> Callable[[str], Host]:
    """Reads a weight from the files, and adds the model's adapter to it in float32."""
    source = files.source
    if not source.adapter:
        return files.read
    changes = load_adapter(source.adapter, source, layers).changes(source.model_type)
    if unplaced := changes.keys() - files.tensors.keys():
        raise InputError(
            f"{source.adapter} cannot be fused, since {source.name} stores no {min(unplaced)}. "
            "Use the adapter as it is."
        )

    def read(name: str) -> Host:
        weight = files.read(name)
        if name in changes:
            weight += changes[name].read()
        return weight

    return read
