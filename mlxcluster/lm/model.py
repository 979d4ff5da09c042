"""`LanguageModel`: a model, or one rank's share of it, as a function of its trainable tensors."""

import functools
import gc
from collections.abc import Mapping, Sequence
from typing import cast

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.arrays.flat import Flat
from mlxcluster.lm import passes
from mlxcluster.lm.backward import Backward
from mlxcluster.lm.datum import Datum, Loss, by_prefix
from mlxcluster.lm.gradient import Gradient, Launched
from mlxcluster.lm.one_pass import OnePass
from mlxcluster.lm.predictor import Predictor
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.tuning import check_tunable, make_tuning
from mlxcluster.lm.weight_mapping import block_of


class LanguageModel:
    """Where it is split, all ranks of its ring make the same calls, and the first has the data."""

    def __init__(
        self,
        source: ModelSource,
        settings: ModelSettings,
        xp: Backend,
        dtype: str,
        blocks: range | None = None,
        *,
        ends: bool = True,
    ) -> None:
        self.xp, self.recomputes = xp, settings.grad_checkpoint
        source = settings.quantized(source)
        check_tunable(source, settings)
        frozen = bool(settings.lora_rank)
        self.predictor = Predictor(source, xp, dtype, blocks, ends=ends, frozen=frozen)
        model = self.predictor.stage.model
        self.tuning = make_tuning(model, source, settings, xp, dtype)
        self._is_whole = ends and len(self.predictor.stage.blocks) == len(model.layers)
        self._one_pass = OnePass(self.predictor.stage, self.tuning)
        _spare_the_libraries_from_collection()

    def own(self, params: Mapping[str, Array]) -> Params:
        """Those that this rank computes with."""
        if isinstance(params, Flat) and self._is_whole:
            return cast(Params, params)
        return {name: params[name] for name in params if block_of(name) in self.predictor.held}

    def at(self, params: Params) -> Predictor:
        """The model with these tensors until the next call, to `generate` or take `log_probs`."""
        self.tuning.bind(self.own(params))
        return self.predictor

    def forward_backward(
        self,
        params: Params,
        data: Sequence[Datum],
        loss: Loss,
        temperature: float = 1.0,
        micro_batch: int | None = None,
        in_flight: int = 1,
    ) -> Gradient:
        """The gradient of the loss's sum over the data, for this rank's own tensors.

        A micro-batch has so many data, and `in_flight` of those are under way at once.
        """
        return self.launch(params, data, loss, temperature, micro_batch, in_flight).wait()

    def launch(
        self,
        params: Params,
        data: Sequence[Datum],
        loss: Loss,
        temperature: float = 1.0,
        micro_batch: int | None = None,
        in_flight: int = 1,
    ) -> Launched:
        """`forward_backward`, without the wait for a GPU."""
        stage, ring = self.predictor.stage, self.predictor.ring
        recomputes, in_flight = ring.share((self.recomputes, in_flight))
        own, groups = self.own(params), list(by_prefix(data, micro_batch))
        is_whole_on_gpu = self._is_whole and ring.size == 1 and not self.xp.as_cpu
        if is_whole_on_gpu and not recomputes and self._one_pass.takes(data, groups):
            return self._one_pass.launch(own, data, groups, loss, temperature)
        backward = Backward(stage, self.tuning, dict(own), loss, temperature, recomputes=recomputes)
        if ring.is_first:
            passes.backpropagate(ring, backward, groups, in_flight)
        else:
            passes.relay_gradients(ring, backward, in_flight)
        return backward.result(data)


def free_unused_models() -> None:
    """A library's model refers to itself, so dropping it frees nothing."""
    gc.unfreeze()
    gc.collect()
    _spare_the_libraries_from_collection.cache_clear()


@functools.cache
def _spare_the_libraries_from_collection() -> None:
    """Each full collection would walk their million objects, for half a second, every step."""
    gc.freeze()
