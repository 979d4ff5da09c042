"""`DistributedWrapper`: torch's DistributedDataParallel, on our group.

Gradients are averaged in buckets, last layers first, overlapped with the backward pass. A rank that
calls `average_gradients` itself, as an MLX rank does, uses no buckets. So the wrappers first check
whether every rank has one, and if not, each makes that single call instead.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mlxcluster import Group, Handle
from mlxcluster.arrays import pytree
from mlxcluster.errors import Misuse
from torch_compat.batch_norm import synchronize_batch_norms
from torch_compat.distributed import world

log = logging.getLogger(__name__)

BUCKET_BYTES = 1 << 23
_serials = itertools.count()


class DistributedWrapper(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str | int | None = None,
        sync_bn: bool = False,
    ) -> None:
        """Moves the model to `device`, if one is given, and starts it from rank 0's weights."""
        super().__init__()
        group = world()
        self.module = model if device is None else model.to(device)
        self._averager = _Averager(model, group, sync_bn) if group.size > 1 else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._averager and torch.is_grad_enabled():
            self._averager.watch(output)
        return output

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in here only add to this rank's gradients."""
        return self._averager.deferring() if self._averager else contextlib.nullcontext()

    def sync_gradients(self) -> None:
        """Average the gradients over the ranks, unless the last backward pass did.

        It is needed after `no_sync`, and on a rank that has no backward pass in this step.
        """
        if self._averager:
            self._averager.sync()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a moving average of the weights, belongs to no job."""
        return {**self.__dict__, "_averager": None}


class _Averager:
    def __init__(self, model: nn.Module, group: Group, sync_bn: bool) -> None:
        self._model, self._group = model, group
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._label = f"model {next(_serials)}"  # Tells two models of equal shapes apart.
        self._deferred = self._in_backward = False
        self._ready: set[str] = set()
        self._sent: list[Handle] = []
        self._buckets: list[list[str]] = []
        self._synced_at: object = None

        if not group.offer(lambda: self._adopt(self._trained)):
            log.warning(
                "Other ranks did not ask for rank 0's weights. Unless they start from the same "
                "ones, have them call group.broadcast(model.trainable_parameters(), model=model)."
            )
        # Batch norm has collectives of its own in the backward pass, whose order must not vary.
        self._overlaps = not synchronize_batch_norms(model, group, every_one=sync_bn)
        if group.offer(lambda: group.gather_json("a wrapper", "DistributedWrapper")):
            self._adopt({n: p for n, p in model.named_parameters() if not p.requires_grad})
            self._adopt(dict(model.named_buffers()))
            self._buckets = _into_buckets(self._trained)
        elif not self._overlaps:
            raise Misuse("Synchronized batch norm needs a DistributedWrapper on every rank.")
        for name, parameter in self._trained.items():
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, name))

    def watch(self, output: Any) -> None:
        """Queue the end-of-backward callback from the outputs, outside any nested backward pass."""
        if self._in_backward and torch._C._current_graph_task_id() == -1:
            if self._sent:
                raise Misuse("The last backward pass failed after some gradients were averaged.")
            self._ready, self._in_backward = set(), False
        for x in pytree.flatten(output).values():
            if isinstance(x, torch.Tensor) and x.grad_fn:
                x.register_hook(lambda _: self._on_backward())

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        before, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = before

    def sync(self) -> None:
        if not self._deferred and self._synced_at != self._moment():
            self._finish()
        self._synced_at = None

    def _moment(self) -> object:
        """A token that changes with an optimizer's step, and when the gradients are cleared."""
        return [(p._version, p.grad is None) for p in self._trained.values()]

    def _on_backward(self) -> None:
        if not self._deferred and not self._in_backward:
            self._in_backward = True
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        self._in_backward = False
        if self._ready:  # torch.autograd.grad also ends here, with no parameter's gradient.
            self._finish()

    def _on_gradient(self, name: str, _: object) -> None:
        self._synced_at = None
        if self._deferred:
            return
        self._on_backward()
        if name in self._ready and any(name in names for names in self._buckets[: len(self._sent)]):
            raise Misuse(
                f"{name} got two gradients in one pass. Checkpoint with use_reentrant=False."
            )
        self._ready.add(name)
        for names in self._buckets[len(self._sent) :] if self._overlaps else ():
            if not self._ready.issuperset(names):
                break  # Every rank must send the buckets in the same order.
            self._send(names)

    def _send(self, names: list[str]) -> None:
        used = torch.tensor([float(self._trained[name].grad is not None) for name in names])
        bucket = {self._label: (self._grads(names), used)}
        self._sent.append(self._group.average_gradients(bucket, async_op=True))

    def _grads(self, names: list[str]) -> dict[str, torch.Tensor]:
        parameters = ((name, self._trained[name]) for name in names)
        return {
            n: _real(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())
            for n, p in parameters
        }

    def _finish(self) -> None:
        try:
            if not self._buckets:
                self._assign(self._group.average_gradients(self._grads(list(self._trained))))
                return
            for names in self._buckets[len(self._sent) :]:
                self._send(names)
            for names, handle in zip(self._buckets, self._sent, strict=True):
                means, used = handle.wait()[self._label]
                # A parameter that no rank used keeps no gradient, so the optimizer skips it.
                self._assign({n: means[n] for n, u in zip(names, used.tolist(), strict=True) if u})
            self._adopt(dict(self._model.named_buffers()))
        finally:
            self._ready, self._sent, self._synced_at = set(), [], self._moment()

    def _assign(self, grads: dict[str, torch.Tensor]) -> None:
        for name, grad in grads.items():
            parameter = self._trained[name]
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad.is_sparse:
                parameter.grad = grad.to_sparse(parameter.grad.sparse_dim())
            else:
                _real(parameter.grad.detach()).copy_(grad)

    def _adopt(self, tensors: dict[str, Any]) -> bool:
        mine = {name: _real(x.data) for name, x in tensors.items()}
        for name, value in self._group.broadcast(mine).items() if mine else ():
            mine[name].copy_(value)
        return True


def _real(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _into_buckets(parameters: dict[str, nn.Parameter]) -> list[list[str]]:
    buckets: list[list[str]] = []
    held = BUCKET_BYTES
    for name, parameter in reversed(parameters.items()):
        if held >= BUCKET_BYTES:
            buckets.append([])
            held = 0
        buckets[-1].append(name)
        held += parameter.numel() * parameter.element_size()
    return buckets
