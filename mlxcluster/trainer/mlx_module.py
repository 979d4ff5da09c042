"""`mlxcluster.Module`: an MLX model that a Trainer can fit."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Host, attach, pytree
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.collectives import Group
from mlxcluster.errors import Misuse
from mlxcluster.trainer.learner import Learner, loss_of
from mlxcluster.trainer.module import Trainable
from mlxcluster.trainer.settings import TrainerSettings


class Module(Trainable, nn.Module):  # type: ignore[misc, name-defined, unused-ignore]
    """`configure_optimizers` returns one of `mlx.optimizers`, which holds its own schedule."""

    def learner(self, settings: TrainerSettings) -> Learner:
        return MlxLearner(self, settings)


class MlxLearner(Learner):
    backend = "mlx"

    def __init__(self, model: Module, settings: TrainerSettings) -> None:
        super().__init__(model, settings)
        if settings.accelerator in ("mps", "cuda") or settings.precision == "16-mixed":
            raise Misuse(
                "An MLX model takes the accelerator auto, cpu, gpu or metal, and the precision "
                "32-true or bf16-mixed."
            )
        self.device_name = settings.accelerator.replace("metal", "gpu")
        self._sums: Any = None

    def weights(self) -> dict[str, Array]:
        return pytree.flatten(self.model.parameters())

    def _load(self, weights: Mapping[str, Host]) -> None:
        self.model.load_weights([(name, attach("mlx").adopt(x)) for name, x in weights.items()])

    def draw_seed(self) -> int:
        return mx.random.randint(0, 1 << 30).item()

    @contextlib.contextmanager
    def running(self, group: Group, seed: int) -> Iterator[None]:
        if self.device_name == "gpu" and not mx.is_available(mx.gpu):
            raise Misuse("MLX finds no GPU on this machine. Pass accelerator='cpu' or 'auto'.")
        self._group = group
        if group.size > 1:  # Or all would drop out the same units.
            mx.random.seed(seed + group.rank)
        with mx.stream(getattr(mx, self.device_name, mx.default_device())):
            yield

    def make_optimizer(self) -> None:
        self._optimizer = self.model.configure_optimizers()
        if not hasattr(self._optimizer, "apply_gradients"):
            kind = type(self._optimizer).__name__
            raise Misuse(f"configure_optimizers must return one MLX optimizer, not a {kind}.")

    def learn(self, batch: Any, index: int, scale: float) -> Array | None:
        model, batch, losses = self.model, self._converted(batch), []

        def scaled_loss(parameters: Any) -> Array:
            model.update(self._converted(parameters))
            losses.append(loss := loss_of(model.training_step(batch, index)))
            return mx.array(0.0) if loss is None else loss.reshape(()).astype(mx.float32) * scale

        trained = model.trainable_parameters()
        try:
            grads = mx.grad(scaled_loss)(trained)
        finally:
            model.update(trained)
        if losses[0] is not None:
            self._sums = (
                grads if self._sums is None else nn.utils.tree_map(mx.add, self._sums, grads)
            )
            mx.eval(self._sums, losses, model.parameters())
        return losses[0]

    def step(self, metrics: Mapping[str, float]) -> None:
        from mlx.optimizers import clip_grad_norm

        model, grads, self._sums = self.model, self._sums, None
        if self._group.size > 1:
            mine = grads or nn.utils.tree_map(mx.zeros_like, model.trainable_parameters())
            total, count = self._group.all_reduce((mine, int(grads is not None)))
            grads = total if count else None
        if grads is not None:
            if self.settings.gradient_clip_val:
                grads, _ = clip_grad_norm(grads, self.settings.gradient_clip_val)
            self._optimizer.update(model, grads)
            mx.eval(model.parameters(), self._optimizer.state)

    def evaluate(self, batch: Any, index: int) -> None:
        self.model.validation_step(self._converted(batch), index)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Batch norm's running statistics, which are each rank's own, are averaged first."""
        trained = self.model.trainable_parameters()
        self._share_statistics()
        self.model.update(self._converted(trained))
        try:
            with super().evaluating():
                yield
        finally:
            self.model.update(trained)

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        self._share_statistics()

    def optimizer_state(self) -> Any:
        return self._optimizer.state

    def load_optimizer_state(self, state: Any) -> None:
        self._optimizer.state = state

    def _share_statistics(self) -> None:
        for layer in self.model.modules() if self._group.size > 1 else ():
            if isinstance(layer, nn.BatchNorm) and layer.track_running_stats:
                both = layer.running_mean, layer.running_var
                layer.running_mean, layer.running_var = self._group.all_reduce(both, op="mean")

    def _converted(self, value: Any) -> Any:
        """NumPy's arrays as MLX's, and float32 in the precision of the compute."""

        def convert(x: Any) -> Any:
            x = attach("mlx").asarray(x) if isinstance(x, np.ndarray) else x
            is_wide = isinstance(x, mx.array) and x.dtype == mx.float32
            return x.astype(mx.bfloat16) if is_wide and self.settings.precision != "32-true" else x

        return pytree.map_leaves(convert, value)
