"""`LanguageModel`: a model as a function of its trainable tensors."""

import functools
import gc
from collections.abc import Sequence

from mlxcluster.arrays import Backend, Params
from mlxcluster.lm.backward import Backward, Gradient
from mlxcluster.lm.datum import Datum, Loss, by_prefix
from mlxcluster.lm.predictor import Predictor, micro_batch_limits
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.tuning import check_tunable, make_tuning


class LanguageModel:
    def __init__(
        self, source: ModelSource, settings: ModelSettings, xp: Backend, dtype: str
    ) -> None:
        self.xp, self.recomputes = xp, settings.grad_checkpoint
        source = settings.quantized(source)
        check_tunable(source, settings)
        self.predictor = Predictor(source, xp, dtype, frozen=bool(settings.lora_rank))
        self.tuning = make_tuning(self.predictor.stage.model, source, settings, xp, dtype)
        _spare_the_libraries_from_collection()

    def at(self, params: Params) -> Predictor:
        """The model with these tensors until the next call, to `generate` or take `log_probs`."""
        self.tuning.bind(params)
        return self.predictor

    def forward_backward(
        self,
        params: Params,
        data: Sequence[Datum],
        loss: Loss,
        temperature: float = 1.0,
        micro_batch: int | None = None,
    ) -> Gradient:
        """The gradient of the loss's sum over the data, with `micro_batch` of them at a time."""
        stage, bind = self.predictor.stage, self.tuning.bind
        backward = Backward(stage, bind, params, loss, temperature, recomputes=self.recomputes)
        for group in by_prefix(data, *micro_batch_limits(data, micro_batch)):
            backward.add(group)
        return backward.result(data)


@functools.cache
def _spare_the_libraries_from_collection() -> None:
    """Each full collection would walk their million objects, for half a second, every step."""
    gc.freeze()
