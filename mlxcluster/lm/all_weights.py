"""Full fine-tuning: the `Tuning` in which every weight trains."""

from collections.abc import Mapping
from pathlib import Path

from mlxcluster.arrays import Backend, Host, Params
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import InputError
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import ModelBackend, adaptable
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import in_files, swapped_axes


class AllWeights:
    """Full fine-tuning. An adapter that came with the model is fused first, in float32."""

    def __init__(self, network: ModelBackend, xp: Backend, source: ModelSource, dtype: str) -> None:
        self._network = network
        self._xp = xp
        self._source = source
        self._dtype = dtype
        self._names = sorted(network.weights())

    def initial(self, seed: int) -> Params:
        source, weights = self._source, self._network.weights()
        if source.adapter:
            adapter = load_adapter(source.adapter, source, adaptable(self._network))
            for path, (down, up) in adapter.pairs.items():
                name, change = f"{path}.weight", adapter.scale * up @ down
                # GPT-2 keeps its projections as (in, out).
                change = change.T if swapped_axes(source.model_type, name) else change
                weights[name] = weights[name] + self._xp.asarray(change)
        return weights

    def bind(self, params: Params) -> None:
        self._network.set_weights({n: self._xp.astype(w, self._dtype) for n, w in params.items()})

    def save(self, params: Params, folder: Path) -> None:
        save_model({name: self._xp.to_host(w) for name, w in params.items()}, self._source, folder)

    def load(self, folder: Path) -> Params:
        tensors = load_tensors(folder / "model.safetensors")
        if missing := [name for name in self._names if self._in_file(name) not in tensors]:
            raise InputError(
                f"{folder} has no {missing[0]}: {self._xp.name} names this model's weights "
                "differently. Resume on the backend that wrote it."
            )
        return {name: self._xp.asarray(tensors[self._in_file(name)]) for name in self._names}

    def _in_file(self, name: str) -> str:
        return in_files(self._source.model_type, name)


def save_model(weights: Mapping[str, Host], source: ModelSource, folder: Path) -> None:
    """A folder that mlx-lm and transformers both load, with `source`'s config and tokenizer."""
    save_side_files(source, folder, next(iter(weights.values())).dtype.name)
    tensors = {in_files(source.model_type, name): w for name, w in weights.items()}
    save_tensors(folder / "model.safetensors", tensors)
