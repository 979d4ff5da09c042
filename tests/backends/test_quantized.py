"""The products with a quantized weight that do not need the kernels, against float64."""

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend, streamed
from mlxcluster.backends.cpu import quantized
from mlxcluster.backends.torch import device_weight
from mlxcluster.lm.quantization import dequantize
from tests.support.quantized import FORMATS, random_packed


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_gpus_products_and_those_without_a_compiler(format, monkeypatch):
    monkeypatch.setattr(quantized, "load_kernels", lambda: None)
    monkeypatch.setattr(streamed, "CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr(device_weight, "_WEIGHTS_AT_ONCE", 2000)
    packed, runs = random_packed(format, "bfloat16", 3, 20, 256), [(2, 1), (0, 3)]
    on_device = device_weight.DeviceWeight.of(packed, load_backend("torch", "cpu"))
    weights_soi = dequantize(packed).astype(float)[[2, 0, 0, 0]]
    for transposed, weights in ((False, weights_soi.swapaxes(1, 2)), (True, weights_soi)):
        x = np.random.default_rng(0).standard_normal(weights.shape[:2], np.float32)
        expected = (x[:, None] @ weights)[:, 0]
        for found in (
            quantized.HostWeight(packed).multiply(x, runs, transposed=transposed),
            on_device.multiply(torch.from_numpy(x), runs, transposed=transposed).numpy(),
        ):
            np.testing.assert_allclose(found, expected, atol=3e-6 * abs(expected).max())


def test_a_device_without_the_int4_product_unpacks_instead():
    packed = random_packed(FORMATS[2], "bfloat16", 32, 128)
    weight = device_weight.DeviceWeight.of(packed, load_backend("torch", "cpu"))
    found = weight.multiply(torch.eye(2, 128, dtype=torch.bfloat16)).float().numpy()
    np.testing.assert_allclose(found, dequantize(packed).T[:2], rtol=2**-8)
    assert device_weight._int4_works.cache_info().currsize
