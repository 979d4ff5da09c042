"""`FullyShardedDataParallel`: a torch module whose parameters are sharded, as under `fsdp`.

The model is divided into units: the members of its lists of layers, and the rest. While a unit
runs, its modules get whole weights from an all-gather, whose backward pass reduce-scatters their
gradients. Under FULL_SHARD, autograd saves only a reference to each weight, so that the weights are
freed after the unit's forward pass and gathered again for its backward pass.
"""

import contextlib
import enum
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mlxcluster import Group, disk
from mlxcluster.algorithms.fsdp import Slices
from mlxcluster.arrays import DTYPES, Host, arrays_of, pytree
from mlxcluster.arrays.streamed import save_streamed
from mlxcluster.errors import Misuse
from mlxcluster.optim import clip_scale
from torch_compat.distributed import world

Tensors = dict[str, torch.Tensor]


class ShardingStrategy(enum.Enum):
    FULL_SHARD = "the weights too"
    SHARD_GRAD_OS = "gradients and optimizer; weights stay whole from forward to backward"
    NO_SHARD = "nothing"


@dataclass(frozen=True)
class MixedPrecision:
    """Each is "bf16", "fp16", "fp32" or a torch dtype. The optimizer's weights keep their own."""

    param: str | torch.dtype = "bf16"
    reduce: str | torch.dtype = "fp32"

    def __post_init__(self) -> None:
        for field in ("param", "reduce"):
            _dtype_name(getattr(self, field))


@dataclass(frozen=True)
class FSDPConfig:
    sharding: ShardingStrategy = ShardingStrategy.FULL_SHARD
    mixed_precision: MixedPrecision | None = None
    # The classes to gather one at a time, in place of the members of the model's lists of layers.
    units: tuple[type[nn.Module], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.sharding, ShardingStrategy):
            raise Misuse(f"sharding must be a ShardingStrategy, not {self.sharding!r}.")


class FullyShardedDataParallel(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        config: FSDPConfig | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        """Starts from rank 0's weights, a tensor at a time. Make the optimizer afterwards."""
        super().__init__()
        self.module = model
        self._sharder = _Sharder(model, config or FSDPConfig(), world(), device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if dtype := self._sharder.compute_dtype:
            args, kwargs = pytree.map_leaves(
                lambda x: _narrowed(x, getattr(torch, dtype)), (args, kwargs)
            )
        with self._sharder.forgetting_weights():
            return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing: gradients accumulate as shards, since whole ones may not fit."""
        return contextlib.nullcontext()

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Clip by the norm over all ranks, and return it. torch's would see only local shards."""
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        square = float(sum(g.float().square().sum() for g in grads))
        norm = self._sharder.slices.group.all_reduce(square) ** 0.5
        for grad in grads:
            grad.mul_(clip_scale(norm, max_norm))
        return norm

    def state_dict(self) -> Tensors:  # type: ignore[override]
        """The unwrapped model's state dict, whole and on the CPU. Every rank calls it."""
        held = self.module.state_dict(keep_vars=True)
        return {key: self._sharder.whole(x) for key, x in held.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        """Load the unwrapped model's state dict. Each rank takes its own shards."""
        held, mine = self.module.state_dict(keep_vars=True), dict(state_dict)
        for key in held.keys() & mine.keys():
            mine[key] = self._sharder.slice_like(held[key], mine[key], key)
        return self.module.load_state_dict(mine, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """`state_dict()` as float32 safetensors, which rank 0 writes a tensor at a time."""
        sharder, held = self._sharder, self.module.state_dict(keep_vars=True)

        def fetch(key: str) -> Host:
            return sharder.whole(held[key]).float().numpy()

        if sharder.group.rank == 0:
            with disk.replacing(Path(path)) as draft:
                save_streamed(draft, {key: sharder.shape(x) for key, x in held.items()}, fetch)
        for key in held if sharder.group.rank else ():
            fetch(key)
        sharder.group.barrier()


class _Location(NamedTuple):
    owner: nn.Module
    key: str
    name: str  # For a tied parameter, its first name.


class _SavedWeight(NamedTuple):
    """What autograd saves in place of a view of a gathered weight."""

    unit: "_Unit"
    name: str
    view: tuple[Any, ...]


class _Sharder:
    def __init__(self, model: nn.Module, config: FSDPConfig, group: Group, device: Any) -> None:
        precision = config.mixed_precision
        self.group, self._strategy = group, config.sharding
        self.is_sharded = config.sharding is not ShardingStrategy.NO_SHARD
        self.slices = Slices(group if self.is_sharded else Group())
        self.compute_dtype = _dtype_name(precision.param) if precision else None
        self.reduce_dtype = _dtype_name(precision.reduce) if precision else None
        self.gathered: dict[int, tuple[_Unit, str]] = {}  # By address.
        self.regathered: dict[_Unit, Tensors] = {}  # One unit at most.
        self._shapes: dict[torch.Tensor, torch.Size] = {}

        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            if group.gather_json(x.is_meta)[0]:
                raise Misuse(f"{name} is on the meta device. Only ranks after 0 may do that.")
        locations = _locations_by_unit(model, config.units)
        self._units = [_Unit(self, root, theirs, device) for root, theirs in locations.items()]
        for module in model.modules():
            for key, x in module.named_buffers(recurse=False):
                module._buffers[key] = self._leaders(x, key).to(_device_for(x, device))

    def adopt(self, parameter: torch.Tensor, name: str, device: Any) -> nn.Parameter:
        whole = self._leaders(parameter, name)
        mine = self.slices.cut(whole) if self.is_sharded else whole
        part = nn.Parameter(mine.to(_device_for(parameter, device)), parameter.requires_grad)
        self._shapes[part] = parameter.shape
        return part

    def shape(self, x: torch.Tensor) -> torch.Size:
        return self._shapes.get(x, x.shape)

    def gather(self, parts: Tensors, dtype: str | None) -> Tensors:
        flat = {name: x.detach().reshape(-1) for name, x in parts.items()}
        return self.slices.gather(flat, {n: self.shape(x) for n, x in parts.items()}, dtype)

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        whole = self.gather({"": x}, None)[""] if x in self._shapes else x.detach()
        return whole.to("cpu", copy=True)

    def slice_like(self, held: torch.Tensor, whole: torch.Tensor, key: str) -> torch.Tensor:
        if whole.shape != self.shape(held):
            raise Misuse(f"{key} has shape {list(whole.shape)}, not {list(self.shape(held))}.")
        return self.slices.cut(whole) if self.is_sharded and held in self._shapes else whole

    def mean(self, grads: Tensors) -> Tensors:
        """This rank's slices of the mean over the ranks."""
        dtype = self.reduce_dtype or arrays_of(x := next(iter(grads.values()))).dtype(x)
        totals = self.slices.reduce(grads, dtype)
        totals = totals if self.is_sharded else self.group.all_reduce(totals)
        return {name: total / self.group.size for name, total in totals.items()}

    def forgetting_weights(self) -> contextlib.AbstractContextManager[object]:
        self.regathered.clear()
        if self._strategy is not ShardingStrategy.FULL_SHARD or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, x: torch.Tensor) -> Any:
        base = x if x._base is None else x._base
        if base.layout == torch.strided and (found := self.gathered.get(base.data_ptr())):
            return _SavedWeight(*found, (x.shape, x.stride(), x.storage_offset()))
        return x.detach(), x._version

    def _unpack(self, saved: Any) -> torch.Tensor:
        if not isinstance(saved, _SavedWeight):
            if saved[0]._version != saved[1]:  # With hooks set, torch skips this check.
                raise Misuse("A tensor that the backward pass needs was changed in place.")
            return saved[0]
        if saved.unit not in self.regathered:
            self.regathered.clear()
            self.regathered[saved.unit] = saved.unit.gather()
        return self.regathered[saved.unit][saved.name].as_strided(*saved.view)

    def _leaders(self, x: torch.Tensor, name: str) -> torch.Tensor:
        mine = torch.empty_like(x, device="cpu") if x.is_meta else x.detach()
        if mine.is_complex():
            return torch.view_as_complex(self._leaders(torch.view_as_real(mine), name))
        return self.group.broadcast({name: mine})[name]


class _Unit:
    """Parameters that are gathered together."""

    def __init__(
        self, sharder: _Sharder, root: nn.Module, locations: list[_Location], device: Any
    ) -> None:
        self.sharder, self._locations, self._depth = sharder, locations, 0
        self.parts: Tensors = {}
        for owner, key, name in locations:
            if name not in self.parts:
                self.parts[name] = sharder.adopt(getattr(owner, key), name, device)
            setattr(owner, key, self.parts[name])
        # Hook every owner, not only the root, since activation checkpointing reruns a module alone.
        for module in dict.fromkeys([root, *(location.owner for location in locations)]):
            module.register_forward_pre_hook(lambda *_: self._enter(), prepend=True)
            module.register_forward_hook(lambda *_: self._leave(), always_call=True)

    def gather(self) -> Tensors:
        """The whole weights, each in its own storage, so that a saved view's offset stays valid."""
        whole = self.sharder.gather(self.parts, self.sharder.compute_dtype)
        return {name: x.clone() if x.storage_offset() else x for name, x in whole.items()}

    def _enter(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        all_gather: Any = _AllGather.apply
        whole = dict(zip(self.parts, all_gather(self, *self.parts.values()), strict=True))
        self.sharder.gathered |= {
            x.data_ptr(): (self, name) for name, x in whole.items() if x.numel()
        }
        for owner, key, name in self._locations:
            # Batch norm's kernels need weights in the dtype of their statistics.
            is_norm = isinstance(owner, nn.modules.batchnorm._BatchNorm)
            weight: Any = whole[name].to(self.parts[name].dtype) if is_norm else whole[name]
            owner._parameters[key] = weight

    def _leave(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        self.sharder.gathered = {
            at: of for at, of in self.sharder.gathered.items() if of[0] is not self
        }
        for owner, key, name in self._locations:
            owner._parameters[key] = self.parts[name]  # type: ignore[assignment]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, unit: _Unit, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.unit, gathered = unit, unit.gather()
        whole = [gathered[name].data for name in unit.parts]  # Not views of what was received.
        frozen = (x for x, part in zip(whole, parts, strict=True) if not part.requires_grad)
        context.mark_non_differentiable(*frozen)
        return tuple(whole)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sharder, parts = context.unit.sharder, context.unit.parts
        sharder.regathered.pop(context.unit, None)
        wanted = {n: g for (n, p), g in zip(parts.items(), grads, strict=True) if p.requires_grad}
        means = sharder.mean(wanted)
        return None, *(means[n].view_as(p).to(p) if n in means else None for n, p in parts.items())


def _locations_by_unit(
    model: nn.Module, classes: tuple[type[nn.Module], ...]
) -> dict[nn.Module, list[_Location]]:
    """A parameter that two units share belongs to the model itself."""

    def blocks(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_list = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            is_layer = isinstance(module, nn.ModuleList | nn.Sequential) and not is_list
            if isinstance(child, classes) if classes else is_layer:
                yield child
            else:
                yield from blocks(child)

    def walk(module: nn.Module, root: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, set()).add(root)
        for child in module.children():
            walk(child, child if child in roots else root)

    roots, users = set(blocks(model)), dict[torch.Tensor, set[nn.Module]]()
    walk(model, model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    found: dict[nn.Module, list[_Location]] = {}
    for owner in model.modules():
        for key, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            root, *others = users[parameter]
            location = _Location(owner, key, names[parameter])
            found.setdefault(model if others else root, []).append(location)
    return found


def _narrowed(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x


def _device_for(x: torch.Tensor, device: Any) -> Any:
    return device if device is not None else "cpu" if x.is_meta else x.device


def _dtype_name(dtype: str | torch.dtype) -> str:
    name = DTYPES.get(str(dtype), str(dtype).removeprefix("torch."))
    if name not in DTYPES.values():
        raise Misuse(f"MixedPrecision takes {', '.join(DTYPES)}, not {dtype!r}.")
    return name
