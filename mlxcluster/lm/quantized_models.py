"""Which of a model's tensors are quantized: in its files, or as it loads under --quantize."""

import functools
import re
from collections.abc import Callable, Iterator

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.errors import InputError
from mlxcluster.lm.quantization import GROUP_SIZE, MXFP4, Format, Packed, quantize
from mlxcluster.lm.quantized_tensors import QuantizedTensor, RowNumbers, read_rows, swapped
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import UNUSED, Tensors, is_transposed

_MATRIX = re.compile(r"(?<!conv)(?<!conv1d)\.weight$|\.experts\.(gate_up|down)_proj$")
# mlx-lm splits latent attention's kv_b_proj by head, and quantizes one part down its columns.
_LATENT = re.compile(r"\.(kv_b_proj|embed_q|unembed_out)\.weight$")
# As in mlx-lm's convert, by the start of model_type. Other models' routers are not quantized.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.\w+)?\.weight$")
_ROUTERS_IN_8_BITS = re.compile("qwen3|gpt_oss|gemma4|granitemoe|lfm2|minimax|jamba|afmoe|laguna")
_ROUTERS_LIKE_THE_REST = re.compile("mixtral|qwen2_moe|olmoe|phimoe|llama4|ernie4_5_moe")
_IN_8_BITS_IN_GRANITE = re.compile(r"(self_attn\.o_proj|\.mlp\.down_proj|^lm_head)\.weight$")


def quantized_on_load(model_type: str, tensors: Tensors, bits: int) -> Tensors:
    """Canonical tensors, with those quantized that mlx-lm's convert would quantize."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        transposed = is_transposed(model_type, name)
        is_matrix = len(tensor.shape) > 1 and _MATRIX.search(name)
        if not is_matrix or swapped(tensor.shape, transposed)[-1] % GROUP_SIZE:
            continue
        if own_bits := _bits_of(model_type, name, bits):
            rows = functools.partial(_quantize_rows, name, tensor, transposed, own_bits)
            format = Format(GROUP_SIZE, own_bits)
            found[name] = QuantizedTensor.of(tensor.shape, format, tensor.dtype, transposed, rows)
    return found


def _bits_of(model_type: str, name: str, bits: int) -> int | None:
    if UNUSED.search(name) or _LATENT.search(name):
        return None
    if _ROUTER.search(name) and not _ROUTERS_LIKE_THE_REST.match(model_type):
        return 8 if _ROUTERS_IN_8_BITS.match(model_type) else None
    is_granite = model_type in ("granite", "granitemoe")
    return 8 if is_granite and _IN_8_BITS_IN_GRANITE.search(name) else bits


def _quantize_rows(
    name: str, tensor: LazyTensor, transposed: bool, bits: int, numbers: Host
) -> Iterator[Packed]:
    for rows in read_rows(tensor, transposed, numbers, swapped(tensor.shape, transposed)[-1]):
        with np.errstate(invalid="ignore"):
            packed = quantize(rows, bits)
        if not np.isfinite(packed.scales).all():
            raise InputError(f"The model's {name} is not finite. Restore its files.")
        yield packed


def quantized_in_files(
    source: ModelSource, stored: Tensors, lay_out: Callable[[Tensors], Tensors]
) -> Tensors:
    """The stored tensors after `lay_out`, with each weight, its scales and its biases as one."""
    plain, matrices = dict(stored), dict[str, QuantizedTensor]()
    for key in stored:
        path = key.removesuffix("scales")[:-1]
        if key.endswith(".scales") and f"{path}.weight" in stored:
            names = (f"{path}.{leaf}" for leaf in ("weight", "scales", "biases"))
            parts = [plain.pop(name) for name in names if name in plain]
            matrices[f"{path}.weight"] = _stored(parts, _group_size(source, path))
        elif key.endswith("_scales") and f"{path}_blocks" in stored:  # gpt-oss's on the hub.
            words = _as_words(plain.pop(f"{path}_blocks"))
            matrices[path] = _stored([words, plain.pop(key)], MXFP4.group_size, transposed=True)
    rows = RowNumbers({key: x for key, x in matrices.items() if not _LATENT.search(key)})
    tensors = lay_out(plain | matrices)
    for key, moved in lay_out(plain | matrices | rows.stand_ins).items():
        tensor = tensors[key]
        if moved.shape != tensor.shape and not isinstance(tensor, QuantizedTensor):
            tensors[key] = rows.moved(tensor.shape, moved) or tensor
    return tensors


def _group_size(source: ModelSource, path: str) -> int:
    """A layer with a precision of its own has an entry. Its bits show in its tensors' shapes."""
    config = source.config.get("quantization") or {}
    own = config[path] if isinstance(config.get(path), dict) else {}
    size = own.get("group_size") or config.get("group_size", MXFP4.group_size)
    if not isinstance(size, int) or size < 1:
        raise InputError(f"{source.folder / 'config.json'} has no group_size. Restore the file.")
    return size


def _stored(parts: list[LazyTensor], group_size: int, transposed: bool = False) -> QuantizedTensor:
    """From its words, its scales and any biases."""
    words, scales, *biases = parts
    inputs = scales.shape[-1] * group_size
    bits = 32 * words.shape[-1] // inputs
    mode = "affine" if biases else f"{'nv' if group_size == 16 else 'mx'}fp{bits}"
    format = Format(group_size, bits, mode)

    def packed_rows(numbers: Host) -> Iterator[Packed]:
        chunks = (read_rows(part, False, numbers, inputs) for part in parts)
        return (Packed(format, *chunk) for chunk in zip(*chunks, strict=True))

    shape = swapped((*scales.shape[:-1], inputs), transposed)
    return QuantizedTensor.of(shape, format, scales.dtype, transposed, packed_rows)


def _as_words(blocks: LazyTensor) -> LazyTensor:
    *rows, groups, octets = blocks.shape
    shape = *rows, groups * octets // 4
    return LazyTensor(shape, "uint32", lambda: blocks.read().view(np.uint32).reshape(shape))
