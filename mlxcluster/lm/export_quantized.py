"""A model folder in MLX's quantized format, as mlx-lm's convert writes one."""

import collections
import functools
import importlib.util
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Host, load_backend
from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.errors import InputError
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.export_folder import save_sharded
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.quantization import GROUP_SIZE, Format, Packed
from mlxcluster.lm.quantized_models import quantized_on_load
from mlxcluster.lm.quantized_tensors import QuantizedTensor
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import BUFFERS, UNUSED, Tensors, to_mlx

log = logging.getLogger(__name__)

_CONSTANT = re.compile(r"\.attn\.|inv_freq$")  # Of what is unused, that which no one misses.


def export_quantized(
    files: ModelFiles, tensors: Tensors, folder: Path, bits: int, dtype: str | None
) -> None:
    """`tensors` take the place of those of `files`. Scales are in `dtype`, or else as the base's.

    A tensor that is quantized already, to no more bits, is written as it is.
    """
    source, dtype = files.source, dtype or _own_dtype(files.tensors)
    tensors = quantized_on_load(source.model_type, given := files.tensors | tensors, bits)
    for name, tensor in given.items():
        if isinstance(tensor, QuantizedTensor) and tensor.format.bits <= _bits(tensors[name]):
            tensors[name] = tensor
    if any(UNUSED.search(name) for name in tensors if not _CONSTANT.search(name)):
        log.warning(f"Only {source.name}'s text model is exported, as by mlx-lm's convert.")
    has_mlx = all(map(importlib.util.find_spec, ("mlx", "mlx_lm")))
    by_key = _as_mlx_lm_holds(source, tensors, dtype) if has_mlx else _dense(files, tensors, dtype)
    formats = {key: x.format for key, x in by_key.items() if isinstance(x, QuantizedTensor)}
    if not formats:
        raise InputError(
            f"No layer of {source.name} has a multiple of {GROUP_SIZE} inputs. Drop --quantize."
        )
    usual = Format(GROUP_SIZE, bits)
    own = {key.removesuffix(".weight"): x._asdict() for key, x in formats.items() if x != usual}
    save_side_files(source, folder, dtype, usual._asdict() | own)
    save_sharded(folder, _in_parts(by_key, dtype), "mlx")


def _bits(tensor: LazyTensor) -> int:
    return tensor.format.bits if isinstance(tensor, QuantizedTensor) else 32


def _own_dtype(tensors: Tensors) -> str:
    dtypes = (getattr(x, "scales_dtype", x.dtype) for x in tensors.values() if len(x.shape) > 1)
    floats = collections.Counter(x for x in dtypes if x in ("float32", "float16", "bfloat16"))
    return floats.most_common(1)[0][0] if floats else "bfloat16"


def _as_mlx_lm_holds(source: ModelSource, tensors: Tensors, dtype: str) -> Tensors:
    """mlx-lm stacks experts and shifts some norms, and does so for unquantized files only."""
    try:
        model: Any = load_model(source, load_backend("mlx", "cpu"), dtype, frozen=False)
    except InputError as error:
        why = str(error).rpartition(". ")[0]
        raise InputError(
            f"MLX's format is for models that run on MLX. {why}. Drop --quantize."
        ) from error
    if other := model.shapes.keys() - tensors.keys():
        raise InputError(f"Only mlx-lm reads {source.name}'s {min(other)}. Pass --backend mlx.")
    model.files.tensors |= {name: tensors[name] for name in model.shapes}
    return model.native_tensors()


def _dense(files: ModelFiles, tensors: Tensors, dtype: str) -> Tensors:
    """Without mlx-lm, a model whose matrices it takes as the hub has them."""
    by_key: Tensors = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor):
            if tensor.transposed or "experts." in name or len(tensor.shape) > 2:
                raise InputError(
                    f"Only mlx-lm knows where {files.source.name}'s {name} goes. Install it, or "
                    "export on a machine that has it."
                )
            by_key[to_mlx(files.source.model_type, name)] = tensor
        elif not UNUSED.search(name):
            own_dtype = tensor.dtype if BUFFERS.search(name) else dtype
            by_key[files.keys[name]] = LazyTensor(tensor.shape, own_dtype, tensor.read)
    return by_key


def _in_parts(tensors: Tensors, dtype: str) -> Tensors:
    """Each quantized weight as its words, its scales and any biases, which are written in turn."""
    packed = functools.lru_cache(maxsize=1)(QuantizedTensor.packed)
    parts: Tensors = {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, QuantizedTensor):
            parts[key] = tensor
            continue
        group_size, bits, mode = tensor.format
        groups = tensor.inputs // group_size
        layout = {"weight": (tensor.inputs * bits // 32, "uint32"), "scales": (groups, "uint8")}
        if mode == "affine":
            layout |= {"scales": (groups, dtype), "biases": (groups, dtype)}
        for leaf, (columns, own_dtype) in layout.items():
            read = functools.partial(_part, packed, tensor, leaf)
            parts[key.removesuffix("weight") + leaf] = LazyTensor(
                (*tensor.rows, columns), own_dtype, read
            )
    return parts


def _part(packed: Callable[[QuantizedTensor], Packed], tensor: QuantizedTensor, leaf: str) -> Host:
    return packed(tensor).parts[leaf]
