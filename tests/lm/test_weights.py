"""A model's weights have the same names and meaning on both backends, for every architecture."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.streamed import lazy_tensors
from mlxcluster.errors import InputError
from mlxcluster.lm import find_model, load_predictor
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.model_config import config_for_both
from mlxcluster.lm.moments import canonical_moments
from tests.support import needs_mlx, tiny_models
from tests.support.architectures import ARCHITECTURES, ONE_OF_EACH_KIND
from tests.support.language_models import relative_error, with_transformers
from tests.support.matrices import by_default_only

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 24))
LONG_ROPE = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
every_architecture = pytest.mark.parametrize("family", ARCHITECTURES)
either_backend = pytest.mark.parametrize("backend", [pytest.param("mlx", marks=needs_mlx), "torch"])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def folder(family, style="transformers"):
        return tiny_models.build(family, tmp_path_factory.mktemp(family), style=style)

    return folder


def unloaded(folder, backend, *, frozen=False):
    xp = load_backend(backend, "cpu")
    return load_model(find_model(str(folder)), xp, "float32", frozen=frozen), xp


def load(folder, backend, *, frozen=False):
    model, xp = unloaded(folder, backend, frozen=frozen)
    model.load_weights(model.shapes)
    return model, xp


def logits(model, xp):
    output = model.library(xp.asarray(TOKENS))
    return getattr(output, "logits", output)


def logits_of_transformers(folder):
    with torch.no_grad():
        return with_transformers(folder)(torch.tensor(TOKENS)).logits.numpy()


def assert_computes(model, xp, expected):
    found = xp.to_host(logits(model, xp))
    np.testing.assert_allclose(found, expected, atol=2e-5 * abs(expected).max())


def gradient(model, xp):
    def loss(params):
        model.set_weights(params)
        return xp.sum(logits(model, xp) * logits(model, xp)), {}

    model.library.train(xp.name == "mlx")  # Or it picks Metal kernels that have no gradient.
    _, grads = xp.value_and_grad(loss, {n: xp.asarray(model.files.read(n)) for n in model.shapes})
    return {name: xp.to_host(grad) for name, grad in grads.items()}


@either_backend
@every_architecture
def test_both_config_styles_agree_with_transformers(built, family, backend):
    expected = logits_of_transformers(built(family))
    for style in tiny_models.STYLES:
        assert_computes(*load(built(family, style), backend), expected)


@needs_mlx
@pytest.mark.parametrize("family", by_default_only(ONE_OF_EACH_KIND, ARCHITECTURES))
def test_backends_agree_on_names_and_gradients(built, family):
    (first, mlx), (second, xp) = load(built(family), "mlx"), load(built(family, "hub"), "torch")
    assert first.shapes == second.shapes
    assert first.blocks == second.blocks
    assert len(first.layers) == len(second.layers) == len(first.blocks)
    assert not any(name.endswith(("correction_bias", "layer_scalar")) for name in first.shapes)
    assert relative_error(gradient(first, mlx), gradient(second, xp)) < 1e-4


@either_backend
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "deepseek_v3", "gpt2"])
def test_weights_come_and_go_a_block_at_a_time(built, family, backend):
    expected = logits_of_transformers(built(family))
    model, xp = unloaded(built(family), backend)
    block = [name for name in model.shapes if name.startswith(f"{model.blocks[0]}.")]
    model.load_weights(model.shapes.keys() - block)
    assert np.isnan(xp.to_host(logits(model, xp))).all()
    model.load_weights(block)
    assert_computes(model, xp, expected)
    model.unset_weights(block)
    assert np.isnan(xp.to_host(logits(model, xp))).all()
    model.set_weights({name: xp.asarray(model.files.read(name)) for name in block})
    assert_computes(model, xp, expected)


def convert_with_mlx_lm(folder, out, bits=None):
    """As `mlx_lm.convert` does. Gives the model."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    model, config = utils.load_model(folder)
    if bits:
        model.set_dtype(mx.bfloat16)
        model, config = utils.quantize_model(
            model, config, 32, bits, quant_predicate=lambda *_: True
        )
    out.mkdir(exist_ok=True)
    mx.save_safetensors(out / "model.safetensors", dict(tree_flatten(model.parameters())))
    (out / "config.json").write_text(json.dumps(config))
    return model


@needs_mlx
@pytest.mark.parametrize("family", [name for name in ARCHITECTURES if name != "gpt_oss"])
def test_a_saved_model_loads_in_both_libraries(built, family, tmp_path):
    """What mlx-lm converts it to has the same canonical tensors again."""
    from transformers import AutoModelForCausalLM

    model, xp = unloaded(built(family), "torch")
    trained = {name: model.files.read(name) * 1.25 for name in model.shapes}
    model.files.save(trained, trained.get, tmp_path)
    _, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"]
    model.set_weights({name: xp.asarray(x) for name, x in trained.items()})
    assert_computes(model, xp, logits_of_transformers(tmp_path))

    convert_with_mlx_lm(tmp_path, tmp_path / "mlx")
    converted, _ = unloaded(tmp_path / "mlx", "torch")
    assert relative_error({n: converted.files.read(n) for n in converted.shapes}, trained) < 1e-6


@needs_mlx
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe"])
def test_a_quantized_model_stays_packed_and_reads_in_float32(built, family, tmp_path):
    import mlx.core as mx
    from mlx.utils import tree_flatten

    theirs = convert_with_mlx_lm(built(family, "hub"), tmp_path, bits=4)
    theirs.set_dtype(mx.float32)
    expected = np.array(theirs(mx.array(TOKENS)))
    model, xp = unloaded(tmp_path, "mlx", frozen=True)
    assert model.shapes == load(built(family), "torch")[0].shapes
    assert np.isnan(xp.to_host(logits(model, xp))).all()
    model.load_weights(model.shapes)
    assert_computes(model, xp, expected)
    assert any(x.dtype == mx.uint32 for _, x in tree_flatten(model.library.parameters()))
    assert_computes(*load(tmp_path, "mlx"), expected)


@either_backend
@pytest.mark.parametrize("scale", [1, 2])
def test_a_stored_head_beats_a_config_that_says_tied(backend, scale, tmp_path):
    from safetensors.numpy import load_file, save_file

    file = tiny_models.build("qwen2", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
    save_file(tensors, file, {"format": "pt"})
    model, xp = load(tmp_path, backend)
    assert ("lm_head.weight" in model.shapes) == (scale != 1)
    assert_computes(model, xp, logits_of_transformers(tmp_path))


@pytest.mark.parametrize(
    ("family", "key", "value", "refuser"),
    [
        pytest.param("gpt2", "scale_attn_weights", False, "mlx", marks=needs_mlx),
        pytest.param("qwen3", "hidden_act", "relu", "mlx", marks=needs_mlx),
        pytest.param("gemma3", "final_logit_softcapping", 5.0, "mlx", marks=needs_mlx),
        pytest.param("deepseek_v3", "rope_interleave", False, "mlx", marks=needs_mlx),
        pytest.param(
            "lfm2", "rope_scaling", {"type": "dynamic", "factor": 4.0}, "mlx", marks=needs_mlx
        ),
        ("llama", "rope_traditional", True, "torch"),
    ],
)
def test_a_key_that_one_library_ignores_is_refused_there(family, key, value, refuser, tmp_path):
    folder = tiny_models.build(family, tmp_path, style="hub", **{key: value})
    other = "torch" if refuser == "mlx" else "mlx"
    with pytest.raises(InputError, match=f"does not follow {key} .* --backend {other}"):
        load(folder, refuser)


@needs_mlx
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
        ("llama", {"pretraining_tp": 2, "attention_dropout": 0.1, "is_llama_config": True}),
        ("gemma2", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 64}),
        ("gemma3", {"hidden_size": 48}),
        (
            "phi3",
            {"rope_scaling": {"type": "longrope", **LONG_ROPE}, "max_position_embeddings": 4096},
        ),
        ("mixtral", {"sliding_window": 4, "router_aux_loss_coef": 0.5}),
        ("lfm2", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("gpt2", {"activation_function": "gelu"}),
    ],
)
def test_other_keys_that_mlx_lm_ignores_are_harmless_or_made_up_for(family, keys, tmp_path):
    folder = tiny_models.build(family, tmp_path, style="hub", **keys)
    assert_computes(*load(folder, "mlx"), logits_of_transformers(folder))


@needs_mlx
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma", {"hidden_act": "gelu"}),
        ("starcoder2", {}),
        ("glm4_moe_lite", {"rms_norm_eps": 0.1}),
        ("recurrent_gemma", {"rms_norm_eps": 0.1, "num_key_value_heads": 1}),
        ("mamba2", {"layer_norm_epsilon": 0.1, "intermediate_size": 128}),
    ],
)
def test_mlx_has_the_gelu_and_the_epsilons_of_transformers(family, keys, tmp_path):
    from scripts.tiny_config import save_tiny

    save_tiny(family, tmp_path, **keys)
    assert_computes(*load(tmp_path, "mlx"), logits_of_transformers(tmp_path))


@needs_mlx
@pytest.mark.parametrize("family", ["exaone", "olmo_hybrid", "mimo_v2_flash"])
def test_weights_and_moments_under_transformers_own_names_are_read(family, tmp_path):
    """Checkpoints of format 1 hold them so."""
    from safetensors.torch import save_file

    from scripts.tiny_config import save_tiny

    base = save_tiny(family, tmp_path / "base")
    saved = shutil.copytree(base, tmp_path / "saved")
    in_memory = {name: 2 * x.detach() for name, x in with_transformers(base).named_parameters()}
    save_file(in_memory, saved / "model.safetensors")
    model, xp = load(base, "torch")
    stored = lazy_tensors(saved / "model.safetensors")
    moments = canonical_moments(saved, stored, model.shapes, str(base), xp)
    read = model.read_checkpoint(saved)
    assert model.shapes.keys() - stored.keys()
    for name in model.shapes:
        np.testing.assert_array_equal(read(name), 2 * model.files.read(name))
        np.testing.assert_array_equal(moments[name].read(), 2 * model.files.read(name))


@pytest.mark.parametrize("blocks", [None, range(1)])
def test_a_model_in_fp8_loads_on_torch(blocks, tmp_path):
    from safetensors.torch import load_file, save_file

    file = tiny_models.build("qwen3", tmp_path) / "model.safetensors"
    plain, packed = load_file(file), load_file(file)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        packed[name] = (plain[name] * 4).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"] = torch.full([n // 8 for n in plain[name].shape], 0.25)
        plain[name] = packed[name].float() / 4
    save_file(plain, file, {"format": "pt"})
    expected = logits_of_transformers(tmp_path)
    save_file(packed, file, {"format": "pt"})
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    config = find_model(str(tmp_path)).config | {"quantization_config": fp8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    xp = load_backend("torch", "cpu")
    model = load_predictor(find_model(str(tmp_path)), xp, "float32", blocks).stage.model
    model.load_weights(model.shapes)
    assert_computes(model, xp, expected)


def test_a_model_that_bitsandbytes_quantized_stays_packed_on_torch(built, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(built("qwen3"), quantization_config=nf4)
    theirs.save_pretrained(tmp_path)
    model, xp = load(tmp_path, "torch", frozen=True)
    assert_computes(model, xp, logits_of_transformers(tmp_path))
    with pytest.raises(InputError, match="stays quantized"):
        load(tmp_path, "torch")


@needs_mlx
def test_a_dense_granite_4_that_mlx_lm_converted_loads_on_torch(tmp_path):
    from scripts.tiny_config import save_tiny

    keys = {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["attention"] * 4}
    folder = save_tiny("granitemoehybrid", tmp_path / "hub", intermediate_size=64, **keys)
    (folder / "config.json").write_text(json.dumps(config_for_both(find_model(str(folder)).config)))
    convert_with_mlx_lm(folder, tmp_path / "mlx")
    assert_computes(*load(tmp_path / "mlx", "torch"), logits_of_transformers(folder))


def test_an_adapter_whose_scale_is_no_number_is_refused(built, tmp_path):
    config = {"r": 2, "lora_alpha": float("nan"), "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="its scale is nan"):
        load_adapter(tmp_path, find_model(str(built("llama"))), {})


def test_torch_refuses_a_phimoe_with_other_than_two_experts_a_token(tmp_path):
    config = {"model_type": "phimoe", "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="does not follow num_experts_per_tok"):
        load(tmp_path, "torch")


@needs_mlx
def test_zero_centred_norms_are_not_rounded_to_the_dtype_of_the_files(tmp_path):
    folder = tiny_models.build("qwen3_5", tmp_path, saved_as="bfloat16")
    assert_computes(*load(folder, "mlx"), logits_of_transformers(folder))


@needs_mlx
@either_backend
def test_gpt_oss_loads_in_mxfp4_as_on_the_hub(backend, tmp_path):
    import mlx.core as mx
    from safetensors.numpy import load_file, save_file

    folder = tiny_models.build("gpt_oss", tmp_path, style="hub")
    plain, packed = (load_file(folder / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith("_proj")]:
        words, scales = mx.quantize(mx.array(packed.pop(name)).swapaxes(1, 2), mode="mxfp4")
        rounded = mx.dequantize(words, scales, mode="mxfp4", dtype=mx.float32)
        plain[name] = np.array(rounded).swapaxes(1, 2).copy()
        packed[f"{name}_blocks"] = np.array(words).view(np.uint8).reshape(*scales.shape, 16)
        packed[f"{name}_scales"] = np.array(scales)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    expected = logits_of_transformers(folder)
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    config = find_model(str(folder)).config | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    model, xp = load(folder, backend, frozen=True)
    assert_computes(model, xp, expected)
    assert relative_error({name: model.files.read(name) for name in model.shapes}, plain) == 0
