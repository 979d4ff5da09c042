"""Full fine-tuning: the `Tuning` in which every weight trains."""

from collections.abc import Callable
from pathlib import Path

from mlxcluster.arrays import Backend, Host, Params
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import ModelBackend, lora_layers


class AllWeights:
    """An adapter that came with the model is fused first."""

    def __init__(self, network: ModelBackend, xp: Backend, dtype: str) -> None:
        self._network = network
        self._xp = xp
        self._dtype = dtype

    def initial(self, seed: int) -> Params:
        self._network.unset_weights(self._network.shapes)  # Or they would be held twice.
        return self._fetch_all(fused_weights(self._network))

    def bind(self, params: Params) -> None:
        self._network.set_weights({n: self._xp.astype(w, self._dtype) for n, w in params.items()})

    def save(self, params: Params, folder: Path) -> None:
        self._network.files.save(params, lambda name: self._xp.to_host(params[name]), folder)

    def load(self, folder: Path) -> Params:
        return self._fetch_all(self._network.read_checkpoint(folder))

    def _fetch_all(self, fetch: Callable[[str], Host]) -> Params:
        return {name: self._xp.asarray(fetch(name)) for name in self._network.shapes}


def fused_weights(network: ModelBackend) -> Callable[[str], Host]:
    """Reads a weight from the files, and adds the model's adapter to it in float32."""
    source = network.files.source
    if not source.adapter:
        return network.read
    adapter = load_adapter(source.adapter, source, lora_layers(network))
    changes = adapter.changes(source.model_type)
    if unplaced := changes.keys() - network.shapes.keys():
        raise InputError(
            f"{source.adapter} cannot be fused, since {source.name} stores no {min(unplaced)}. "
            "Use the adapter as it is."
        )

    def read(name: str) -> Host:
        weight = network.read(name)
        if name in changes:
            weight += changes[name].read()
        return weight

    return read
