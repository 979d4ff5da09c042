"""`LanguageModel`: a model, or one rank's share of it, as a function of its trainable tensors."""

import functools
import gc
from collections.abc import Mapping, Sequence

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm import passes
from mlxcluster.lm.backward import Backward, Gradient
from mlxcluster.lm.datum import Datum, Loss, by_prefix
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
        self.tuning = make_tuning(self.predictor.stage.model, source, settings, xp, dtype)
        _spare_the_libraries_from_collection()

    def own(self, params: Mapping[str, Array]) -> Params:
        """Those that this rank computes with."""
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
        stage, ring = self.predictor.stage, self.predictor.ring
        recomputes, in_flight = ring.share((self.recomputes, in_flight))
        own = self.own(params)
        backward = Backward(stage, self.tuning, own, loss, temperature, recomputes=recomputes)
        if ring.is_first:
            passes.backpropagate(ring, backward, by_prefix(data, micro_batch), in_flight)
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
