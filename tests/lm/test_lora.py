"""LoRA covers the same layers on both backends, and PEFT and mlx-lm compute the same with it."""

import json

import numpy as np
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import InputError
from mlxcluster.inference.batch import Batch, Piece
from mlxcluster.inference.runner import Runner
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.adapters import MLX_FILE, PEFT_FILE
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.lora_targets import place, select_targets
from mlxcluster.models.pretrained import outline
from tests.support import BACKENDS, needs, needs_mlx, tiny_models
from tests.support.architectures import ONE_OF_EACH_KIND
from tests.support.language_models import (
    PROMPT,
    load,
    mlx_log_probs,
    nudged,
    our_grads,
    our_log_probs,
    torch_log_probs,
    with_transformers,
)
from tests.support.matrices import by_default_only
from tests.support.tiny_models import ARCHITECTURES

needs_peft = needs("peft")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
EXPERTS = ("experts",)


def cpu(backend):
    return load_backend(backend, "cpu")


def close(ours, theirs, tolerance=2e-4):
    theirs = theirs.detach() if hasattr(theirs, "detach") else theirs
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


def trained(folder, xp, out, **settings):
    """Saves a trained-looking adapter in `out`, and gives its log-probabilities."""
    model, initial = load(folder, xp, lora_rank=3, **settings)
    before, params = our_log_probs(model, initial), nudged(xp, initial)
    out.mkdir(exist_ok=True)
    model.tuning.save(params, out)
    for name, tensor in model.tuning.load(out).items():
        np.testing.assert_equal(xp.to_host(tensor), xp.to_host(params[name]))
    after = our_log_probs(model, params)
    assert abs(after - before).max() > 0.02
    return after


def with_mlx_lm(folder, adapter):
    """mlx-lm's own LoRA, on a base that has the windows and the tensors that it would miss."""
    from mlx_lm.utils import load_adapters

    base = load_model(find_model(str(folder)), cpu("mlx"), "float32", frozen=True)
    base.load_weights(base.shapes)
    return load_adapters(base.library, adapter)


@needs_mlx
@needs_peft
@pytest.mark.parametrize("family", by_default_only(ONE_OF_EACH_KIND, ARCHITECTURES))
def test_both_backends_and_both_libraries_agree_on_an_adapter_of_all_layers(tiny, family, tmp_path):
    check_everywhere(tiny(family), tmp_path)


@needs_mlx
@needs_peft
@pytest.mark.parametrize("model_type", ["gemma3", "gptj", "exaone", "nemotron_h"])
def test_so_they_do_where_a_library_names_the_layers_otherwise(model_type, tmp_path):
    from scripts.tiny_config import save_tiny

    targets = "attention,mlp,experts" if model_type == "nemotron_h" else "all"  # PEFT: no Mamba.
    check_everywhere(save_tiny(model_type, tmp_path / "base"), tmp_path, targets)


def check_everywhere(base, tmp_path, targets="all"):
    adapter = tmp_path / "torch/adapters"
    on_torch, on_mlx = (
        trained(base, cpu(backend), tmp_path / backend, lora_targets=(targets,))
        for backend in ("torch", "mlx")
    )
    for file in (PEFT_FILE, MLX_FILE):
        np.testing.assert_equal(
            load_tensors(adapter / file), load_tensors(tmp_path / "mlx/adapters" / file)
        )
    close(on_mlx, on_torch)
    close(on_torch, torch_log_probs(with_transformers(base, adapter)))
    close(on_mlx, mlx_log_probs(with_mlx_lm(base, adapter)))
    model, fused = load(adapter, cpu("torch"), lora_rank=0)
    close(our_log_probs(model, fused), on_torch)


@pytest.mark.sampled
@needs_peft
@every_backend
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_gradient_is_pefts(tiny, backend, family, tmp_path):
    xp = cpu(backend)
    model, params = load(tiny(family), xp, lora_rank=3, lora_targets=EXPERTS)
    params = nudged(xp, params)
    grads = {name: xp.asarray(x) for name, x in our_grads(model, params).items()}
    for name, tensors in (("params", params), ("grads", grads)):
        (tmp_path / name).mkdir()
        model.tuning.save(tensors, tmp_path / name)

    theirs = with_transformers(tiny(family), tmp_path / "params/adapters")
    torch_log_probs(theirs).sum().backward()
    ours = load_tensors(tmp_path / "grads/adapters" / PEFT_FILE)
    expected = {
        name.replace(".default", ""): weight.grad.numpy()
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    assert ours.keys() == expected.keys()
    for name in expected:
        close(ours[name], expected[name], 1e-3 * abs(expected[name]).max())


@needs_mlx
@needs_peft
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {"lora_targets": EXPERTS, "lora_layers": 1}),
        ("mixtral", {"lora_targets": ("q_proj,experts.gate_up_proj",)}),
        ("lfm2", {"lora_targets": ("q_proj",)}),  # Its last block has none.
    ],
)
def test_both_libraries_load_an_adapter_of_some_layers(tiny, family, settings, tmp_path):
    base, adapter = tiny(family), tmp_path / "adapters"
    ours = trained(base, cpu("torch"), tmp_path, **settings)
    close(ours, torch_log_probs(with_transformers(base, adapter)))
    close(ours, mlx_log_probs(with_mlx_lm(base, adapter)))
    (adapter / PEFT_FILE).unlink()
    close(ours, our_log_probs(*load(adapter, cpu("mlx"))))


@needs_peft
@every_backend
def test_a_peft_adapter_of_experts_is_built_on_with_other_targets(tiny, backend, tmp_path):
    from peft import LoraConfig, get_peft_model

    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(
        r=2, init_lora_weights=False, target_modules=["v_proj"], target_parameters=experts
    )
    first, second = tmp_path / "first", tmp_path / "second"
    theirs = get_peft_model(with_transformers(tiny("qwen3_moe")), config).eval()
    theirs.save_pretrained(first)
    close(our_log_probs(*load(first, cpu(backend))), torch_log_probs(theirs))

    both = trained(first, cpu(backend), second, lora_targets=("q_proj",), lora_layers=1)
    close(both, torch_log_probs(with_transformers(tiny("qwen3_moe"), second / "adapters")))
    close(both, our_log_probs(*load(second, cpu(backend))))

    path = first / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peft_version": "0.18.1"}))
    with pytest.raises(InputError, match="swapped the inputs and outputs"):
        load(first, cpu(backend))


@needs_mlx
@every_backend
def test_mlx_lms_separate_gate_and_up_projections_are_built_on(tiny, backend, tmp_path):
    base, adapter = tiny("qwen3_moe"), tmp_path / "adapters"
    trained(base, cpu("mlx"), tmp_path, lora_targets=("all",))
    (adapter / PEFT_FILE).unlink()
    tensors = load_tensors(adapter / MLX_FILE)
    apart = {name: -x if "up_proj.lora_a" in name else x for name, x in tensors.items()}
    save_tensors(adapter / MLX_FILE, apart)
    close(our_log_probs(*load(adapter, cpu(backend))), mlx_log_probs(with_mlx_lm(base, adapter)))


@needs_mlx
def test_quantized_experts_take_lora(tmp_path):
    from mlx_lm import convert

    published = tiny_models.build("mixtral", tmp_path / "base", style="hub")
    base = tmp_path / "quantized"
    convert(str(published), str(base), quantize=True, q_group_size=32)
    ours = trained(base, cpu("mlx"), tmp_path, lora_targets=EXPERTS)
    close(ours, mlx_log_probs(with_mlx_lm(base, tmp_path / "adapters")))
    halved = our_log_probs(*load(tmp_path / "adapters", cpu("mlx"), "bfloat16"))
    assert np.median(abs(halved - ours)) < 0.05  # Rounding may send a token to another expert.


@pytest.mark.parametrize(
    ("backend", "targets"),
    [("torch", "all,kv_b_proj"), pytest.param("mlx", "all", marks=needs_mlx)],
)
def test_one_batch_holds_rows_with_and_without_the_adapter(tiny, backend, targets):
    xp = cpu(backend)
    model, initial = load(tiny("deepseek_v3"), xp, lora_targets=(targets,))

    def second_step(params, adapted):
        runner = Runner(model.at(params).decoder())
        for start in (0, 1):
            pieces = [Piece(row, start, 1, True, adapted[row]) for row in (0, 1)]
            hidden = runner.run(Batch([PROMPT[start], PROMPT[-1 - start]], pieces))
        return xp.to_host(runner.logits(hidden))

    params = nudged(xp, initial)
    base, adapted = second_step(initial, [True, True]), second_step(params, [True, True])
    close(second_step(params, [False, True]), [base[0], adapted[1]])


def test_mambas_dt_proj_is_no_default_target_and_its_lora_is_never_ignored(tmp_path):
    from transformers import MambaConfig

    tiny_models.save_random(
        MambaConfig(vocab_size=300, hidden_size=16, num_hidden_layers=1), tmp_path
    )
    xp = cpu("torch")
    assert not any("dt_proj" in name for name in load(tmp_path, xp)[1])
    model, initial = load(tmp_path, xp, lora_targets=("dt_proj",))
    with pytest.raises(InputError, match="dt_proj without calling the layer"):
        model.at(nudged(xp, initial))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("targets", [(), ("all",)])
def test_a_forecast_counts_the_experts_lora(tiny, family, targets):
    tensors = outline(
        find_model(str(tiny(family))), ModelSettings(lora_targets=targets), 0
    ).tensors.values()
    params = load(tiny(family), cpu("torch"), lora_targets=targets)[1].values()
    expected = sum(x.numel() for x in params)
    assert sum(x.size for x in tensors if x.role == "trainable") == pytest.approx(expected, rel=0.2)


ATTENTION = "kv_a_proj_with_mqa o_proj q_a_proj q_b_proj"


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("attention", ATTENTION),
        ("mlp", "down_proj gate_proj up_proj"),
        ("experts", "experts.down_proj experts.gate_up_proj"),
        ("down_proj, kv_b_proj", "down_proj kv_b_proj"),
        ("self_attn,experts.down_proj", f"experts.down_proj {ATTENTION}"),
        (None, f"down_proj gate_proj {ATTENTION} up_proj"),
    ],
)
def test_targets_are_groups_or_names(tiny, targets, expected):
    network = load_model(find_model(str(tiny("deepseek_v3"))), cpu("torch"), "float32", frozen=True)
    names = ModelSettings(lora_targets=(targets,) if targets else ()).lora_targets
    picked = [place(path)[1] for path in select_targets(network.lora.layers, names, "it")]
    found = {name.split(".", 1)[1].removeprefix("shared_experts.") for name in picked}
    assert sorted(found) == expected.split()


@pytest.mark.parametrize("target", ["experts", "query", "proj", ""])
def test_a_target_that_matches_nothing_is_refused_with_those_that_would(tiny, target):
    choices = r"groups attention, mlp, all, or the layers mlp\.down_proj, .*self_attn\.v_proj\.$"
    with pytest.raises(InputError, match=f"--lora-targets '{target}' matches no .*{choices}"):
        load(tiny("llama"), cpu("torch"), lora_targets=(f"q_proj,{target}",))
