"""What we save loads in mlx-lm, transformers and PEFT, and what they save loads here."""

import json
import shutil

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.adapters import MLX_FILE, PEFT_FILE
from mlxcluster.lm.datum import cross_entropy
from mlxcluster.models.pretrained import Pretrained, outline
from tests.support import needs, needs_mlx
from tests.support.language_models import (
    load,
    mlx_log_probs,
    nudged,
    our_grads,
    our_log_probs,
    torch_log_probs,
    with_transformers,
)
from tests.support.tiny_models import FAMILIES

needs_peft = needs("peft")
every_family = pytest.mark.parametrize("family", FAMILIES)


def trained(folder, xp, out, **settings):
    """Saves a trained-looking model in `out`, and gives its log-probabilities."""
    model, initial = load(folder, xp, **settings)
    before, params = our_log_probs(model, initial), nudged(xp, initial)
    out.mkdir(exist_ok=True)
    model.tuning.save(params, out)
    np.testing.assert_equal(
        *({n: xp.to_host(x) for n, x in p.items()} for p in (model.tuning.load(out), params))
    )
    after = our_log_probs(model, params)
    assert abs(after - before).max() > 0.05
    return after


def with_mlx_lm(folder, adapter=None):
    import mlx_lm

    return mlx_lm.load(str(folder), adapter_path=adapter and str(adapter))[0]


def for_both(tiny, family, tmp_path):
    """The model as its publishers ship it. transformers 5 alone writes less than mlx-lm needs."""
    model, params = load(tiny(family), load_backend("torch", "cpu"), lora_rank=0)
    (tmp_path / "base").mkdir()
    model.tuning.save(params, tmp_path / "base")
    return tmp_path / "base"


def close(ours, theirs):
    np.testing.assert_allclose(
        ours, theirs.detach() if torch.is_tensor(theirs) else theirs, atol=2e-4
    )


@needs_peft
def test_peft_finds_the_base_of_our_adapter(tiny, xp, tmp_path):
    from peft import AutoPeftModelForCausalLM

    ours = trained(tiny("llama"), xp, tmp_path)
    close(ours, torch_log_probs(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapters")))


@needs_mlx
@needs_peft
def test_all_load_an_adapter_of_the_last_block(tiny, xp, tmp_path):
    base, adapter = for_both(tiny, "llama", tmp_path), tmp_path / "adapters"
    ours = trained(base, xp, tmp_path, lora_layers=1)
    close(ours, mlx_log_probs(with_mlx_lm(base, adapter)))
    close(ours, torch_log_probs(with_transformers(base, adapter)))
    close(ours, our_log_probs(*load(adapter, xp)))


@pytest.mark.sampled
@needs_peft
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt2", {"target_modules": r".*\.c_(attn|proj)", "fan_in_fan_out": True}),
    ],
)
def test_a_peft_adapter_is_built_on(tiny, xp, tmp_path, family, options, rank):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    theirs = get_peft_model(with_transformers(tiny(family)), config).eval()
    theirs.save_pretrained(tmp_path / "first")
    close(our_log_probs(*load(tmp_path / "first", xp, lora_rank=rank)), torch_log_probs(theirs))

    both_stages = trained(tmp_path / "first", xp, tmp_path / "second", lora_rank=rank)
    saved = (tiny(family), tmp_path / "second/adapters") if rank else (tmp_path / "second",)
    close(both_stages, torch_log_probs(with_transformers(*saved)))


@needs_mlx
def test_an_mlx_lm_adapter_on_the_last_layers_is_built_on(tiny, xp, tmp_path):
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.tuner.utils import linear_to_lora_layers

    base, lora = for_both(tiny, "llama", tmp_path), {"rank": 2, "scale": 20.0, "dropout": 0.0}
    theirs = with_mlx_lm(base)
    theirs.freeze()
    linear_to_lora_layers(theirs, 1, lora)
    theirs.update(tree_map(lambda x: x + 0.01, theirs.trainable_parameters()))
    mx.save_safetensors(str(tmp_path / MLX_FILE), dict(tree_flatten(theirs.trainable_parameters())))
    config = {"model": str(base), "num_layers": 1, "lora_parameters": lora}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    close(our_log_probs(*load(tmp_path, xp)), mlx_log_probs(theirs))


@pytest.mark.parametrize(("kept", "dropped"), [(PEFT_FILE, MLX_FILE), (MLX_FILE, PEFT_FILE)])
def test_an_adapter_with_a_layer_missing_is_refused(tiny, xp, tmp_path, kept, dropped):
    trained(tiny("llama"), xp, tmp_path)
    (tmp_path / "adapters" / dropped).unlink()
    tensors = load_tensors(tmp_path / "adapters" / kept)
    rest = {name: x for name, x in tensors.items() if "1.mlp.up_proj" not in name}
    save_tensors(tmp_path / "adapters" / kept, rest)
    with pytest.raises(InputError, match=r"lacks .*layers\.1\.mlp\.up_proj"):
        load(tmp_path, xp)


def test_a_model_with_a_tensor_missing_is_refused(tiny, xp, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tensors = load_tensors(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_tensors(folder / "model.safetensors", tensors)
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load(folder, xp)


def test_pickled_weights_are_never_loaded(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights are never loaded"):
        find_model(str(folder))


@pytest.mark.sampled
@needs_mlx
@every_family
def test_an_mlx_conversion_loads_on_either_backend(tiny, xp, family, tmp_path):
    from mlx_lm import convert

    convert(str(for_both(tiny, family, tmp_path)), str(tmp_path / "converted"), dtype="float32")
    expected = torch_log_probs(with_transformers(tiny(family)))
    close(our_log_probs(*load(tmp_path / "converted", xp)), expected)


@needs_mlx
def test_a_quantized_base_takes_lora_that_mlx_lm_loads(tiny, tmp_path):
    from mlx_lm import convert

    base, xp = tmp_path / "quantized", load_backend("mlx", "cpu")
    convert(str(for_both(tiny, "llama", tmp_path)), str(base), quantize=True, q_group_size=32)
    close(trained(base, xp, tmp_path), mlx_log_probs(with_mlx_lm(base, tmp_path / "adapters")))

    model, params = load(base, xp)
    grads = {name: xp.asarray(x) for name, x in our_grads(model, params).items()}
    before = our_log_probs(model, params).sum()
    after = our_log_probs(model, {name: x + 1e-4 * grads[name] for name, x in params.items()}).sum()
    squared_norm = sum(float(xp.sum(g * g)) for g in grads.values())
    assert after - before == pytest.approx(1e-4 * squared_norm, rel=0.05)

    source, settings = find_model(str(base)), ModelSettings()
    split = Pretrained(source, settings, cross_entropy, xp, "float32", tokens=8, seed=0).model
    forecast = outline(source, settings, 8)
    held, expected = (sum(x.size for x in m.tensors.values()) for m in (split, forecast))
    assert expected == pytest.approx(held, rel=0.1)

    with pytest.raises(InputError, match="--lora-rank"):
        load(base, xp, lora_rank=0)
