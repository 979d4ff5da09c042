"""Shapes that have broken a GPU's fused attention. On a machine with a GPU, they run there."""

import pytest
import torch

from mlxcluster.arrays.protocol import CAUSAL
from mlxcluster.backends.torch.arrays import create
from mlxcluster.backends.torch.attention import attention, unfused
from tests.support.backends import backend_named


@pytest.mark.parametrize("attend", [attention, unfused])
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (257, 513), (1, 1100), (3, 3)])
def test_transposed_bfloat16_rows_attend_as_in_float64(attend, queries, keys):
    device, draw = backend_named("torch-as-gpu").device, torch.Generator().manual_seed(0)
    shapes = [(2, queries, 4, 64), (2, keys, 2, 64), (2, keys, 2, 64)]
    q, k, v = (torch.randn(shape, generator=draw).bfloat16().transpose(1, 2) for shape in shapes)
    found = attend(q.to(device), k.to(device), v.to(device), CAUSAL, 0.2, None)

    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    is_future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    expected = (0.2 * q.double() @ k.mT).masked_fill(is_future, -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(found.cpu().double(), expected, atol=0.02, rtol=0.01)


def test_cudnn_is_not_left_to_plan_for_each_length():
    torch.backends.cuda.enable_cudnn_sdp(True)
    create("cpu")
    assert not torch.backends.cuda.cudnn_sdp_enabled()
