"""One suite over every backend and device that this machine has, against float64 arithmetic."""

import importlib.util

import numpy as np
import pytest

from mlxcluster.arrays import NUMPY, arrays_of, load_backend
from mlxcluster.errors import InputError

DEVICES = ["mlx:cpu", "mlx:gpu", "torch:cpu", "torch:cuda", "torch:mps"]
X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("bfloat16").astype(np.float64)
ROWS = np.int32([2, 0, 2, 1])
PICKS = np.arange(12, dtype=np.int32).reshape(3, 4, 1) % 5

OPERATIONS = {
    "arithmetic": (lambda xp, x: (2 * x - x / 4 + 1) * x, (2 * X - X / 4 + 1) * X),
    "matmul": (lambda xp, x: x @ x[0].T, X @ X[0].T),
    "slice": (lambda xp, x: x[1:, None, ..., -2:].reshape(-1), X[1:, :, -2:].ravel()),
    "concat": (lambda xp, x: xp.concat([x, x[:, :1]], 1), np.hstack([X, X[:, :1]])),
    "transpose": (lambda xp, x: xp.transpose(x, (2, 0, 1)), np.einsum("abc->cab", X)),
    "take": (lambda xp, x: xp.take(x, xp.asarray(ROWS), 1), X[:, ROWS]),
    "take_along": (
        lambda xp, x: xp.take_along(x, xp.asarray(PICKS)),
        (X * (np.arange(5) == PICKS)).sum(-1, keepdims=True),
    ),
    "where": (lambda xp, x: xp.where(x > 0, x, -1.0), X * (X > 0) - (X <= 0)),
    "minimum": (lambda xp, x: xp.minimum(x, -x), -abs(X)),
    "clip": (lambda xp, x: xp.clip(x, -0.5, 0.25), np.median([X, X * 0 - 0.5, X * 0 + 0.25], 0)),
    "exp": (lambda xp, x: xp.exp(x), np.e**X),
    "sqrt": (lambda xp, x: xp.sqrt(x * x), abs(X)),
    "sum": (lambda xp, x: xp.sum(x[0, 0]), X[0, 0].sum()),
    "sum_axis": (lambda xp, x: xp.sum(x, 1), X.sum(1)),
    "argmax": (lambda xp, x: xp.argmax(x), X.argsort(-1)[..., -1]),
    "sort": (lambda xp, x: xp.sort(x), np.sort(X)),
    "cumsum": (lambda xp, x: xp.cumsum(x), X @ np.triu(np.ones((5, 5)))),
    "logsumexp": (lambda xp, x: xp.logsumexp(x * 64), np.logaddexp.reduce(X * 64, -1)),
    "softmax": (lambda xp, x: xp.softmax(x), np.e**X / (np.e**X).sum(-1, keepdims=True)),
    "zeros": (lambda xp, x: xp.zeros((2, 0, 3), xp.dtype(x)), np.zeros((2, 0, 3))),
}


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


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_operations(arrays, dtype, tolerance):
    x = arrays.astype(arrays.asarray(X), dtype)
    for name, (operation, expected) in OPERATIONS.items():
        found = arrays.to_host(operation(arrays, x))
        assert found.shape == np.shape(expected), name
        np.testing.assert_allclose(
            found.astype(float), expected, tolerance, tolerance, err_msg=name
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_bytes_survive_the_trip_to_the_device_and_back(arrays, dtype, shape):
    host = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    x = arrays.asarray(host)
    back = arrays.to_host(x)
    assert arrays.dtype(x) == dtype
    assert arrays_of(x).name == arrays.name
    assert (back.dtype, back.shape, back.tobytes()) == (host.dtype, shape, host.tobytes())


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
def test_vjp_by_hand(arrays):
    a, b, seed = (arrays.asarray(np.float32(x)) for x in ([1, 2], [3, 4], [10, 100]))
    outputs, pulled = arrays.vjp(lambda a, b: [a * b, a + 1], [a, b], [seed, b])
    assert [arrays.to_host(y).tolist() for y in outputs] == [[3, 8], [2, 3]]
    assert [arrays.to_host(g).tolist() for g in pulled] == [[33, 404], [10, 200]]
