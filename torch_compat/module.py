"""`Module`: a torch model that a Trainer can fit, with Lightning's hooks."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from mlxcluster import Group
from mlxcluster.arrays import Array, Host, attach, pytree
from mlxcluster.errors import Misuse, first_line
from mlxcluster.trainer.batches import Share
from mlxcluster.trainer.learner import Learner, loss_of
from mlxcluster.trainer.module import Trainable
from mlxcluster.trainer.settings import TrainerSettings
from torch_compat import loaders
from torch_compat.batch_norm import synchronize_batch_norms

_HALVES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Module(Trainable, nn.Module):
    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers()), torch.empty(0)).device

    def learner(self, settings: TrainerSettings) -> Learner:
        return TorchLearner(self, settings)


class TorchLearner(Learner):
    backend = "torch"

    def __init__(self, model: Module, settings: TrainerSettings) -> None:
        super().__init__(model, settings)
        self.device_name = settings.accelerator.replace("metal", "mps")

    def weights(self) -> dict[str, Array]:
        return {name: x for name, x in self.model.state_dict().items() if torch.is_tensor(x)}

    def _load(self, weights: Mapping[str, Host]) -> None:
        cpu = attach("torch", "cpu")
        self.model.load_state_dict(
            {name: cpu.adopt(x) for name, x in weights.items()}, strict=False
        )

    def draw_seed(self) -> int:
        return int(torch.randint(1 << 30, ()))

    def gpus(self) -> int:
        return max(1, torch.cuda.device_count() * (self.device_name not in ("cpu", "mps")))

    @contextlib.contextmanager
    def running(self, group: Group, seed: int) -> Iterator[None]:
        model, home, self._group = self.model, self.model.device, group
        self._device = torch.device(attach("torch", self.device_name).device)
        try:
            torch.zeros(1, device=self._device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise Misuse(
                f"torch cannot use the accelerator {self.settings.accelerator} here "
                f"({first_line(error)}). Pass accelerator='auto'."
            ) from None
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        unpatched = [layer for layer in model.modules() if "forward" not in vars(layer)]
        try:
            model.to(self._device)
            if group.size > 1:
                torch.manual_seed(seed + group.rank)  # So that dropout differs between ranks.
                synchronize_batch_norms(model, group, every_one=self.settings.sync_batchnorm)
            yield
        finally:
            model.to(home)
            for layer in unpatched:
                vars(layer).pop("forward", None)

    def make_optimizer(self) -> None:
        self._optimizer, self._schedules = _unpack(self.model.configure_optimizers())
        self._optimizer.zero_grad()
        self._counts = {"step": 0, "epoch": 0}
        is_narrow = self.settings.precision == "16-mixed"
        self._scaler = torch.amp.GradScaler(self._device.type) if is_narrow else None

    def learn(self, batch: Any, index: int, scale: float) -> Array | None:
        with torch.enable_grad():
            with self._autocast():
                loss = loss_of(self.model.training_step(self._on_device(batch), index))
            if loss is None:
                return None
            scaled = loss.float() * scale if loss.element_size() < 4 else loss * scale
            (self._scaler.scale(scaled) if self._scaler else scaled).backward()
        return loss.detach()

    def step(self, metrics: Mapping[str, float]) -> None:
        optimizer = self._optimizer
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if self._group.size > 1:
            self._add_up([p for p in parameters if p.requires_grad])
        if any(p.grad is not None for p in parameters):
            if self._scaler:
                self._scaler.unscale_(optimizer)
            if self.settings.gradient_clip_val:
                nn.utils.clip_grad_norm_(parameters, self.settings.gradient_clip_val)
            if self._scaler:
                self._scaler.step(optimizer)
                self._scaler.update()
            else:
                optimizer.step()
        self.model.zero_grad()
        optimizer.zero_grad()
        self._advance("step", metrics)

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        self._advance("epoch", metrics)

    def evaluate(self, batch: Any, index: int) -> None:
        with torch.no_grad(), self._autocast():
            self.model.validation_step(self._on_device(batch), index)

    def optimizer_state(self) -> Any:
        return {"counts": self._counts, "parts": [x.state_dict() for x in self._stateful()]}

    def load_optimizer_state(self, state: Any) -> None:
        self._counts = state["counts"]
        for part, saved in zip(self._stateful(), state["parts"], strict=False):
            part.load_state_dict(saved)

    def shares(self, data: Any, group: Group, seed: int, epoch: int) -> Iterator[Share]:
        if loaders.is_indexed(data):
            return loaders.shares(data, group, seed, epoch)
        return super().shares(data, group, seed, epoch)

    def pin(self, data: Any) -> Any:
        return loaders.pin(data.dataset) if loaders.is_indexed(data) else super().pin(data)

    def unpin(self, data: Any, pinned: Any) -> Any:
        if not isinstance(data, DataLoader) or not pinned:
            return super().unpin(data, pinned)
        loaders.unpin(data.dataset, pinned)
        return data

    def _add_up(self, parameters: list[nn.Parameter]) -> None:
        """A parameter that no rank used keeps no gradient, so the optimizer skips it."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        used = torch.tensor([float(p.grad is not None) for p in parameters])
        sums, users = self._group.all_reduce((grads, used))
        for parameter, total, count in zip(parameters, sums, users.tolist(), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(total) if count else None

    def _advance(self, interval: str, metrics: Mapping[str, float]) -> None:
        self._counts[interval] += 1
        for schedule in self._schedules:
            is_due = self._counts[interval] % schedule.get("frequency", 1) == 0
            if schedule.get("interval", "epoch") != interval or not is_due:
                continue
            if not isinstance(schedule["scheduler"], ReduceLROnPlateau):
                schedule["scheduler"].step()
            elif (monitor := str(schedule.get("monitor"))) in metrics:
                schedule["scheduler"].step(metrics[monitor])
            else:
                raise Misuse(
                    f"ReduceLROnPlateau monitors {monitor!r}, which has not been logged. Set "
                    f'"monitor" to one of: {", ".join(metrics)}.'
                )

    def _stateful(self) -> list[Any]:
        schedulers = [schedule["scheduler"] for schedule in self._schedules]
        return [self._optimizer, *schedulers, *filter(None, [self._scaler])]

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if half := _HALVES.get(self.settings.precision):
            return torch.autocast(self._device.type, half)
        return contextlib.nullcontext()

    def _on_device(self, batch: Any) -> Any:
        if hasattr(batch, "to"):
            return batch.to(self._device)
        return pytree.map_leaves(lambda x: x.to(self._device) if hasattr(x, "to") else x, batch)


def _unpack(found: Any) -> tuple[torch.optim.Optimizer, list[dict[str, Any]]]:
    """The optimizer and scheduler, from any form that Lightning accepts for one optimizer."""
    schedules: list[Any] = []
    if isinstance(found, list | tuple) and len(found) == 2 and isinstance(found[0], list | tuple):
        found, schedules = found
    if isinstance(found, list | tuple) and len(found) == 1:
        [found] = found
    if isinstance(found, Mapping):
        if schedule := found.get("lr_scheduler"):
            named = schedule if isinstance(schedule, Mapping) else {"scheduler": schedule}
            schedules = [{"monitor": found.get("monitor"), **named}]
        found = found.get("optimizer")
    if not isinstance(found, torch.optim.Optimizer):
        raise Misuse(
            "configure_optimizers must return one optimizer, ([optimizer], [scheduler]) or "
            f'{{"optimizer": ..., "lr_scheduler": ...}}, not a {type(found).__name__}.'
        )
    return found, [dict(x) if isinstance(x, Mapping) else {"scheduler": x} for x in schedules]
