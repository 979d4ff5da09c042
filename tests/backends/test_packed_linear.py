"""A frozen linear layer on a CPU, in each layout, against torch's own."""

import copy

import pytest
import torch

from mlxcluster.backends.torch.packed_linear import pack


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("inputs", [48, 640])
def test_it_gives_the_same_product_gradient_and_weight(inputs, saved_as, tied):
    torch.manual_seed(0)
    usual = torch.nn.Linear(inputs, 512).to(saved_as).float().requires_grad_(False)
    pack(packed := copy.deepcopy(usual), tied=tied)
    x, cotangent = torch.randn(2, 5, inputs), torch.randn(2, 5, 512)
    ours, theirs = (torch.autograd.functional.vjp(f, x, cotangent) for f in (packed, usual))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(packed(x), usual(x))
    assert torch.equal(packed.weight, usual.weight)
