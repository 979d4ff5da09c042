"""The sizes of any language model, from its files alone, to foretell memory and traffic."""

import re
from typing import NoReturn

from mlxcluster.arrays.files import tensor_shapes
from mlxcluster.lm import ModelSource
from mlxcluster.models.segments import Segment, SegmentedModel, Tensor


def outline(source: ModelSource, lora_rank: int) -> SegmentedModel:
    """It cannot be run. A word of quantized weights counts as two weights in half precision."""
    shapes = {n: shape for file in source.weight_files for n, shape in tensor_shapes(file).items()}
    bits, tensors = (source.config.get("quantization") or {}).get("bits", 32), {}
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        is_packed = kind == "weight" and f"{module}.scales" in shapes
        tensors[name] = Tensor((1 + is_packed, *shape), "frozen" if lora_rank else "trainable")
        if lora_rank and kind == "weight" and len(shape) == 2 and re.search(r"\.\d+\.", name):
            inputs = shape[1] * 32 // bits if is_packed else shape[1]
            tensors[f"{module}.lora"] = Tensor((lora_rank, shape[0] + inputs))
    return SegmentedModel(tensors, [Segment("model", tuple(tensors), _never)], _never, _never)


def _never(*_: object) -> NoReturn:
    raise AssertionError("an outline has only sizes")
