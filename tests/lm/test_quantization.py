"""Both backends compute the quantized model that mlx-lm's convert makes, and keep it packed."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.backends.cpu.decoder import CpuDecoder
from mlxcluster.backends.torch.quantized import PackedWeight
from mlxcluster.errors import InputError
from mlxcluster.lm import Predictor, find_model
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.quantization import Format, Packed, dequantize, quantize, widen
from mlxcluster.lm.sizes import measure
from tests.support import needs_mlx, tiny_models
from tests.support.architectures import ONE_OF_EACH_KIND, QUANTIZABLE
from tests.support.language_models import load, nudged, our_grads, our_log_probs, relative_error
from tests.support.matrices import by_default_only

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 12))
BACKENDS = ("mlx", "torch")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def folder(family):
        where = tmp_path_factory.mktemp(family)
        return tiny_models.build(family, where, "bfloat16", "hub", **QUANTIZABLE[family])

    return folder


def converted(folder, out, bits=4, group_size=64, **options):
    """Quantize as `mlx_lm.convert` does. Gives the logits of mlx-lm's model, in float32."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    plain = load_model(
        find_model(str(folder)), load_backend("mlx", "cpu"), "bfloat16", frozen=False
    )
    plain.load_weights(plain.shapes)
    config = json.loads((folder / "config.json").read_text())
    model, config = utils.quantize_model(plain.library, config, group_size, bits, **options)
    mx.save_safetensors(out / "model.safetensors", dict(tree_flatten(model.parameters())))
    (out / "config.json").write_text(json.dumps(config))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(TOKENS)))


def loaded(source, backend):
    model = load_model(source, load_backend(backend, "cpu"), "float32", frozen=True)
    model.load_weights(model.shapes)
    return model


def assert_computes(model, expected):
    output = model.library(model._xp.asarray(TOKENS))
    found = model._xp.to_host(getattr(output, "logits", output))
    np.testing.assert_allclose(found, expected, atol=3e-5 * abs(expected).max())


def held_bytes(model):
    """With vectors and other plain tensors in float32."""
    if model._xp.name == "mlx":
        from mlx.utils import tree_flatten

        return sum(x.nbytes for _, x in tree_flatten(model.library.parameters()))
    held = {id(x): x for x in model.library.state_dict(keep_vars=True).values()}.values()
    parts = (x.host.packed.parts.values() if isinstance(x, PackedWeight) else [x] for x in held)
    return sum(x.nbytes for some in parts for x in some)


@needs_mlx
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_bits_are_those_of_mlx(bits, dtype):
    import mlx.core as mx

    xp = load_backend("mlx", "cpu")
    weight = np.random.default_rng(0).standard_normal((3, 40, 256)).astype(dtype)
    weight[0, :3] = [[0], [1.5], [-2]]
    weight[0, 3] = abs(weight[0, 3]) + 1
    theirs, packed = mx.quantize(xp.asarray(weight), 64, bits), quantize(weight, bits)
    for found, expected in zip(packed.parts.values(), theirs, strict=True):
        assert found.tobytes() == xp.to_host(expected).tobytes()
    words, *scaling = theirs
    expected = mx.dequantize(words, *(x.astype(mx.float32) for x in scaling), 64, bits)
    np.testing.assert_allclose(dequantize(packed), expected, atol=1e-6)
    np.testing.assert_array_equal(dequantize(widen(packed, Format(32, 8))), dequantize(packed))


@needs_mlx
def test_mxfp4_unpacks_as_in_mlx():
    import mlx.core as mx

    parts = mx.quantize(mx.random.normal((8, 64), key=mx.random.key(0)), mode="mxfp4")
    found = dequantize(Packed(Format(32, 4, "mxfp4"), *map(np.array, parts)))
    np.testing.assert_array_equal(found, mx.dequantize(*parts, mode="mxfp4", dtype=mx.float32))


@needs_mlx
@pytest.mark.parametrize("family", by_default_only([*ONE_OF_EACH_KIND, "qwen3_5_moe"], QUANTIZABLE))
def test_quantizing_on_load_gives_the_model_of_mlx_lms_convert(built, family, tmp_path):
    expected = converted(built(family), tmp_path)
    on_load, stored = replace(find_model(str(built(family))), quantize=4), find_model(str(tmp_path))
    ours, theirs = (ModelFiles(source).tensors for source in (on_load, stored))
    for name in (name for name in theirs if len(theirs[name].shape) == 2):
        assert getattr(ours[name], "format", None) == getattr(theirs[name], "format", None), name
    for backend in BACKENDS:
        # mlx-lm rounds a zero-centred norm after adding 1 to it.
        sources = [stored] if family == "qwen3_5_moe" else [stored, on_load]
        for source in sources:
            model = loaded(source, backend)
            assert_computes(model, expected)
            sizes = measure(source, "float32")
            assert held_bytes(model) == pytest.approx(sizes.weight_bytes, rel=0.01)
    shapes = [shape for unit in sizes.units for shape in unit.layers.values()]
    assert sorted(shapes) == sorted(model.lora.layers.values())


def mixed_precision(path, _):
    """Even a mixture's gate and up projections differ, which transformers holds as one tensor."""
    formats = {"gate_proj": (32, 3), "up_proj": (64, 5), "down_proj": (64, 6), "o_proj": (32, 2)}
    group_size, bits = formats.get(path.rpartition(".")[2], (64, 4))
    return not path.endswith("k_proj") and {"group_size": group_size, "bits": bits}


@pytest.mark.sampled
@needs_mlx
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "options",
    [{"bits": 8}, {"quant_predicate": mixed_precision}, {"group_size": 32, "mode": "mxfp4"}],
    ids=["8 bits", "mixed", "mxfp4"],
)
def test_each_stored_format_stays_packed_on_torch(built, family, options, tmp_path):
    expected = converted(built(family), tmp_path, **options)
    model = loaded(find_model(str(tmp_path)), "torch")
    assert_computes(model, expected)
    experts = model.layers[0].mlp.experts
    assert type(experts.gate_up_proj) is type(experts.down_proj) is PackedWeight
    for weight in model.library.state_dict(keep_vars=True).values():
        weight.host = None  # As on a GPU.
    assert_computes(model, expected)


@needs_mlx
def test_torch_names_a_format_that_only_mlx_runs(built, tmp_path):
    expected = converted(built("llama3"), tmp_path, group_size=16, mode="nvfp4")
    assert_computes(loaded(find_model(str(tmp_path)), "mlx"), expected)
    with pytest.raises(InputError, match=r"nvfp4.*--backend mlx"):
        loaded(find_model(str(tmp_path)), "torch")


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["llama3", "qwen3_moe", "qwen3_5_moe"])
def test_lora_has_the_gradient_that_it_has_on_the_dequantized_model(built, family, xp, tmp_path):
    files = ModelFiles(replace(find_model(str(built(family))), quantize=4))
    files.save(files.tensors, files.read, tmp_path)
    found = []
    for folder, on, bits in (
        (built(family), xp, "4"),
        (tmp_path, load_backend("torch", "cpu"), None),
    ):
        model, params = load(folder, on, quantize=bits, lora_targets=("all",))
        params = nudged(on, params)
        found.append(our_grads(model, params) | {"log-probs": our_log_probs(model, params)})
    assert relative_error(*found) < 1e-4


@pytest.mark.parametrize("backend", [pytest.param("mlx", marks=needs_mlx), "torch"])
def test_a_stage_quantizes_only_its_blocks_and_has_the_cpu_decoder(built, backend):
    source = replace(find_model(str(built("llama3"))), quantize=8)
    predictor = Predictor(source, load_backend(backend, "cpu"), "float32", range(1))
    assert isinstance(predictor.decoder(), CpuDecoder)
    stage, xp = predictor.stage, predictor.xp
    outputs = (stage.plain(xp.asarray(TOKENS), None, range(count)) for count in (1, 2))
    assert [np.isnan(xp.to_host(x)).all() for x in outputs] == [False, True]


def test_the_backward_pass_keeps_no_unpacked_weight(built):
    model = loaded(replace(find_model(str(built("qwen3_moe"))), quantize=4), "torch")
    x, saved = torch.ones(1, 2, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        model.library(inputs_embeds=x)
    assert 0 < max(saved) < 32 * 64  # The smallest matrix's size.


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    from safetensors.numpy import load_file, save_file

    file = tiny_models.build("llama3", tmp_path, **QUANTIZABLE["llama3"]) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.inf
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        loaded(replace(find_model(str(tmp_path)), quantize=4), "torch")
