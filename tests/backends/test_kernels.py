"""The C kernels against NumPy in float64, at each width of vector that this CPU can run."""

import logging
import platform
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from threadpoolctl import threadpool_limits

from mlxcluster.backends.cpu.kernels import (
    Dense,
    Kernels,
    NoKernels,
    Panels,
    QuantizedMatrix,
    fits_bfloat16,
    load_kernels,
    open_kernels,
)
from mlxcluster.backends.cpu.kernels.build import build, for_this_cpu
from mlxcluster.lm.quantization import dequantize
from tests.support import needs_kernels
from tests.support.quantized import FORMATS, random_packed

pytestmark = needs_kernels


@pytest.fixture(scope="module", params=["native", "x86-64", "haswell"])
def kernels(request):
    if request.param == "native":
        return Kernels(build(for_this_cpu()))
    if platform.machine() != "x86_64" or " avx2 " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs an x86 CPU with AVX2")
    return Kernels(build([f"-march={request.param}"]))


def normal(*shape):
    normal.count += 1
    return np.random.default_rng([normal.count, *shape]).standard_normal(shape, np.float32)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    normal.count = 0


def in_16_bits(x):
    return x.astype("bfloat16").astype(np.float32)


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=3e-6 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("threads", [1, 3, 4])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 33), (64, 128), (1700, 50)])
def test_products_at_every_edge_of_a_tile_a_panel_and_a_block(kernels, threads, inputs, outputs):
    weight = in_16_bits(normal(outputs, inputs))
    panels, exact = Panels(kernels, weight), weight.astype(float)
    with threadpool_limits(threads, "openmp"):
        for rows in [*range(14), 96, 97, 400]:
            x, y = normal(rows, inputs), normal(rows, outputs)
            assert_close(Dense(panels)(x), x @ exact.T)
            assert_close(Dense(Panels(kernels, panels.weight_io()))(y), y @ exact)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("threads", "scales", "groups", "outputs"),
    [(1, "float32", 1, 1), (3, "float16", 3, 259), (1, "bfloat16", 25, 6)],
)
def test_quantized_products_at_every_edge(kernels, format, threads, scales, groups, outputs):
    packed = random_packed(format, scales, outputs, groups * format.group_size)
    exact = dequantize(packed).astype(float)
    with threadpool_limits(threads, "openmp"):
        for transposed, matrix in ((False, exact.T), (True, exact)):
            layer = Dense(QuantizedMatrix(kernels, packed, transposed=transposed))
            for rows in [*range(8), 97]:
                x = normal(rows, len(matrix))
                assert_close(layer(x), x @ matrix)


def test_a_quantized_matrix_whose_parts_do_not_fit_is_refused(kernels):
    packed = random_packed(FORMATS[2], "float32", 4, 128)
    for part in ({"words": packed.words[:3]}, {"biases": packed.biases[:3]}, {"biases": None}):
        with pytest.raises(ValueError, match="expected a contiguous matrix"):
            QuantizedMatrix(kernels, packed._replace(**part))


@pytest.mark.parametrize("rank", [1, 4, 11])
def test_a_layer_adds_its_bias_and_its_adapter(kernels, rank):
    weight, bias, x = in_16_bits(normal(70, 45)), normal(70), normal(45, 30).T
    down, up = normal(45, rank), normal(70, rank).T
    exact = x.astype(float)
    found = Dense(Panels(kernels, weight), bias, (down, up))(x)
    assert_close(found, exact @ weight.T + bias + exact @ down @ up)


def test_norms_and_gates_over_the_whole_range(kernels):
    x, weight = normal(3, 2, 37), normal(37)
    spread = np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 0.5)
    assert_close(kernels.rms_norm(weight, 0.5, x), x / spread * weight)
    gate = np.array([-1e30, -200, *np.linspace(-40, 40, 999), 200, 1e30], np.float32)
    found = kernels.swiglu(gate, np.full_like(gate, 3))
    np.testing.assert_allclose(found, 3 * expit(gate.astype(float)) * gate, rtol=5e-6, atol=1e-7)


@pytest.mark.parametrize("d", [6, 64, 128])
def test_a_query_attends_to_the_slots_of_its_own_sequence_up_to_itself(kernels, d):
    order = np.random.default_rng(0).permutation(400)
    spans = [(order[:300], 9), (np.r_[order[:129], order[390:]], 2), (order[350:351], 1)]
    q, (keys, values) = 4 * normal(12, 6, d), normal(2, 400, 2, d)
    found = kernels.attend(q, keys, values, kernels.visible(spans))
    seen = [slots[: len(slots) - i] for slots, queries in spans for i in range(queries)[::-1]]
    for token, slots in enumerate(seen):
        k, v = (x[slots].astype(float).swapaxes(0, 1) for x in (keys, values))
        expected = softmax(q[token].reshape(2, 3, d) @ k.swapaxes(1, 2) / d**0.5, -1) @ v
        assert_close(found[token], expected.reshape(6, d))


def test_arrays_that_a_kernel_would_overrun_are_refused(kernels):
    with pytest.raises(ValueError, match=r"float32\(2, 8\)"):
        Dense(Panels(kernels, in_16_bits(normal(4, 8))))(normal(2, 7))
    with pytest.raises(ValueError, match="float16"):
        kernels.swiglu(normal(4).astype(np.float16), normal(4))
    for slots, queries in [([0, 3], 1), ([-1, 2], 1), ([0], 2)]:
        with pytest.raises(IndexError):
            visible = kernels.visible([(np.array(slots), queries)])
            kernels.attend(normal(queries, 1, 2), *normal(2, 3, 1, 2), visible)


def test_one_value_that_would_be_rounded_rules_a_weight_out():
    weight = in_16_bits(normal(5, 9))
    assert fits_bfloat16(weight)
    weight[4, 8] = 1.001
    assert not fits_bfloat16(weight)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "gcc -fno-such-flag", "'"])
def test_without_a_compiler_there_is_advice_and_no_error(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(logging.getLogger("mlxcluster"), "propagate", True)
    with caplog.at_level(logging.INFO, "mlxcluster"):
        assert load_kernels.__wrapped__() is None
    assert "Install gcc" in caplog.text


def test_a_damaged_library_is_built_again_and_a_bad_cache_is_named(monkeypatch, tmp_path):
    name = Path(open_kernels().library._name).name
    (tmp_path / "mlxcluster").mkdir()
    (damaged := tmp_path / "mlxcluster" / name).touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert open_kernels().library._name == str(damaged)
    monkeypatch.setenv("XDG_CACHE_HOME", str(damaged))
    with pytest.raises(NoKernels, match="XDG_CACHE_HOME"):
        open_kernels()


def test_kernels_that_were_compiled_wrongly_are_not_used(monkeypatch, tmp_path):
    (header := tmp_path / "wrong.h").write_text("#include <math.h>\n#define sqrtf(x) (x)\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", f"gcc -include {header}")
    with pytest.raises(NoKernels, match="`rms_norm` is wrong"):
        open_kernels()
