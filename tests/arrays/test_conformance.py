"""One suite over every backend and device that this machine has, against float64 arithmetic."""

import importlib.util

import numpy as np
import pytest

from mlxcluster.arrays import NUMPY, arrays_of, load_backend
from mlxcluster.arrays.conformance import TOLERANCES, X, wrong_operations
from mlxcluster.errors import InputError

DEVICES = ["mlx:cpu", "mlx:gpu", "torch:cpu", "torch:cuda", "torch:mps"]


@pytest.fixture(params=["numpy", *DEVICES])
def arrays(request):
    if request.param == "numpy":
        return NUMPY
    name, device = request.param.split(":")
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    try:
        return load_backend(name, device)
    except InputError:
        pytest.skip(f"this machine has no {request.param}")


differentiable = pytest.mark.parametrize("arrays", DEVICES, indirect=True)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_operations(arrays, dtype):
    assert wrong_operations(arrays, dtype) == []


def test_a_wrong_operation_is_found():
    class Biased(type(NUMPY)):
        def sqrt(self, x):
            return np.sqrt(x + 1e-3)

    assert wrong_operations(Biased(), "float32") == ["sqrt"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_bytes_survive_the_trip_to_the_device_and_back(arrays, dtype, shape):
    host = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    x = arrays.asarray(host)
    back = arrays.to_host(x)
    assert arrays.dtype(x) == dtype
    assert arrays_of(x).name == arrays.name
    assert (back.dtype, back.shape, back.tobytes()) == (host.dtype, shape, host.tobytes())


def test_a_numpy_scalar_goes_to_the_device_too(arrays):
    assert arrays.to_host(arrays.asarray(np.float32(1.5))).tolist() == 1.5


def test_a_transposed_array_comes_back_contiguous(arrays):
    host = arrays.to_host(arrays.asarray(np.float32([[1, 2, 3], [4, 5, 6]])).T)
    assert host.flags.c_contiguous
    assert host.ravel().tolist() == [1, 4, 2, 5, 3, 6]


@pytest.mark.parametrize("arrays", ["numpy", "mlx:cpu", "torch:cpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_host_view_is_no_copy(arrays, dtype):
    x = arrays.astype(arrays.asarray(X), dtype)
    arrays.eval(x)
    assert np.shares_memory(arrays.to_host(x), arrays.to_host(x))


@differentiable
def test_gradient_by_hand(arrays):
    def f(p):
        return arrays.sum(p["w"] * p["w"] * arrays.stop_gradient(p["w"])), {"double": 2 * p["w"]}

    params = {"w": arrays.asarray(np.float32([1, 2])), "unused": arrays.zeros((3,))}
    (value, extras), grads = arrays.value_and_grad(f, params)
    assert float(value) == 9
    assert arrays.to_host(extras["double"]).tolist() == [2, 4]
    assert arrays.to_host(grads["w"]).tolist() == [2, 8]
    assert arrays.to_host(grads["unused"]).tolist() == [0, 0, 0]


@differentiable
def test_the_softmaxes_of_attention_and_scoring_over_a_wide_range(arrays):
    x = np.float32([[0, -1e30, -100, -20.3], [90, 3.5, 89.25, -np.inf]])
    expected = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    found = arrays.to_host(arrays.softmax(arrays.asarray(x)))
    np.testing.assert_allclose(found, np.exp(expected), rtol=1e-5, atol=1e-37)
    chosen = arrays.log_softmax_at(arrays.asarray(x), arrays.asarray(np.int32([[3], [2]])))
    np.testing.assert_allclose(arrays.to_host(chosen), expected[[0, 1], [3, 2]], rtol=1e-5)


@differentiable
def test_vjp_by_hand(arrays):
    a, b, seed = (arrays.asarray(np.float32(x)) for x in ([1, 2], [3, 4], [10, 100]))
    outputs, pulled = arrays.vjp(lambda a, b: [a * b, a + 1], [a, b], [seed, b])
    assert [arrays.to_host(y).tolist() for y in outputs] == [[3, 8], [2, 3]]
    assert [arrays.to_host(g).tolist() for g in pulled] == [[33, 404], [10, 200]]


@differentiable
def test_gelu_and_its_slope_over_a_wide_range(arrays):
    def gelu(x):
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2

    host = np.float32([-1e4, *np.linspace(-12, 12, 97), 1e4])
    x, exact = arrays.asarray(host), host.astype(float)
    _, [slope] = arrays.vjp(lambda x: [arrays.gelu(x)], [x], [arrays.asarray(np.ones_like(host))])
    np.testing.assert_allclose(arrays.to_host(arrays.gelu(x)), gelu(exact), atol=2e-6)
    expected = (gelu(exact + 1e-4) - gelu(exact - 1e-4)) / 2e-4
    np.testing.assert_allclose(arrays.to_host(slope), expected, atol=1e-5)
