"""Exports in MLX's quantized format, against mlx-lm's own convert and loader."""

import functools
import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.cli import export_checks
from mlxcluster.lm import export_folder, find_model, load_predictor
from mlxcluster.lm.adapters import fused_tensors
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.model_files import ModelFiles
from tests.support import needs_mlx, tiny_models
from tests.support.architectures import QUANTIZABLE
from tests.support.language_models import (
    COMPLETIONS,
    PROMPT,
    load,
    mlx_log_probs,
    nudged,
    our_log_probs,
)

FAMILIES = ["llama3", "qwen3_moe", "qwen3_5_moe"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def folder(family, dtype="float32"):
        where = tmp_path_factory.mktemp(family)
        return tiny_models.build(family, where, dtype, "hub", **QUANTIZABLE[family])

    return folder


@pytest.fixture(autouse=True)
def few_answers(monkeypatch):
    monkeypatch.setattr(export_checks, "PROBES", 1)


def adapter(base, size=0.1, **settings):
    """Saves one in `tuned`, and gives its log-probabilities."""
    xp = load_backend("torch", "cpu")
    model, params = load(base, xp, lora_targets=("all",), **settings)
    params = nudged(xp, params, size)
    Path("tuned").mkdir()
    model.tuning.save(params, Path("tuned"))
    return our_log_probs(model, params)


def in_mlx_lm(folder, **options):
    import mlx.core as mx
    import mlx_lm

    model = mlx_lm.load(str(folder), **options)[0]
    model.set_dtype(mx.float32)
    return mlx_log_probs(model)


def on_torch(folder):
    predictor = load_predictor(find_model(str(folder)), load_backend("torch", "cpu"), "float32")
    return predictor.score(PROMPT, COMPLETIONS)


def stored(folder):
    """We write A_log in the float32 that mlx-lm computes it in."""
    import mlx.core as mx

    files = (mx.load(str(path)) for path in Path(folder).glob("*.safetensors"))
    tensors = {name: x for file in files for name, x in file.items()}
    tensors |= {n: x.astype(mx.bfloat16) for n, x in tensors.items() if n.endswith("A_log")}
    return {name: (x.dtype, x.shape, bytes(x)) for name, x in tensors.items()}


@needs_mlx
@pytest.mark.parametrize(("family", "bits"), [("llama3", 8), ("qwen3_moe", 4), ("qwen3_5_moe", 4)])
def test_it_writes_the_tensors_of_mlx_lms_convert(cli, built, family, bits, monkeypatch):
    import mlx_lm

    monkeypatch.setattr(export_folder, "SHARD_BYTES", 30_000)
    base = built(family, "bfloat16")
    mlx_lm.convert(str(base), "theirs", quantize=True, q_bits=bits)
    assert "mlx-lm\n" in cli.command(f"export {base} --quantize {bits} --out ours").ok().out
    assert stored("ours") == stored("theirs")
    ours, theirs = (json.loads(Path(x, "config.json").read_text()) for x in ("ours", "theirs"))
    for key, usual in theirs["quantization"].items():
        found = ours["quantization"].get(key, ours["quantization"])
        assert usual.items() <= found.items() if isinstance(usual, dict) else usual == found
    index = json.loads(Path("ours/model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == stored("theirs").keys() and len(set(index.values())) > 1


@needs_mlx
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_adapter_is_quantized_as_by_convert_and_loads_on_torch(cli, built, family):
    import mlx_lm

    adapter(built(family))
    cli.command("export tuned --out plain").ok()
    mlx_lm.convert("plain", "theirs", quantize=True)
    cli.command("export tuned --quantize 4 --out ours --backend torch").ok()
    expected = in_mlx_lm("theirs")
    np.testing.assert_allclose(in_mlx_lm("ours"), expected, atol=2e-4)
    np.testing.assert_allclose(on_torch("ours"), expected, atol=2e-4)


@needs_mlx
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_on_a_quantized_base_loads_in_mlx_lm_as_saved(cli, built, family):
    import mlx_lm

    mlx_lm.convert(str(built(family)), "base", quantize=True)
    expected = adapter(Path("base").absolute())
    np.testing.assert_allclose(
        in_mlx_lm("base", adapter_path="tuned/adapters"), expected, atol=2e-4
    )


@needs_mlx
def test_an_adapter_that_was_trained_under_quantize_is_kept_exact(cli, built):
    expected = adapter(built("qwen3_moe"), size=0.003, quantize="4")
    assert "Rounding" not in cli.command("export tuned --out plain").ok().err
    np.testing.assert_allclose(in_mlx_lm("plain"), expected, atol=2e-4)

    assert "Add --no-fuse" in cli.command("export tuned --quantize 4 --out fused").ok().err
    assert "Rounding" not in cli.command("export tuned --quantize 4 --no-fuse --out two").ok().err
    np.testing.assert_allclose(
        in_mlx_lm("two/base", adapter_path="two/adapters"), expected, atol=2e-4
    )
    np.testing.assert_allclose(on_torch("two"), expected, atol=2e-4)


def test_without_mlx_a_dense_model_is_still_written(cli, built, monkeypatch):
    has_mlx, find_spec = importlib.util.find_spec("mlx"), importlib.util.find_spec
    expected = our_log_probs(*load(built("llama3"), load_backend("torch", "cpu"), quantize="4"))
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda x: x != "mlx_lm" and find_spec(x))
        flags = "--quantize 4 --backend torch --out"
        assert "not tried" in cli.command(f"export {built('llama3')} {flags} dense").ok().out
        cli.command(f"export {built('qwen3_moe')} {flags} mixture").fails(2, "Install it")
    np.testing.assert_allclose(on_torch("dense"), expected, atol=2e-4)
    if has_mlx:
        np.testing.assert_allclose(in_mlx_lm("dense"), expected, atol=2e-4)


def test_flags_that_do_not_go_together_are_refused(cli, tiny):
    cli.command("export x --quantize 4 --format gguf").fails(2, "MLX's format")
    cli.command("export x --no-fuse").fails(2, "Add --quantize")
    cli.command(f"export {tiny('llama')} --quantize 4 --no-fuse").fails(2, "has no adapter")


def test_requantizing_keeps_an_adapter_that_is_far_smaller_than_a_step(cli, built):
    adapter(built("llama3"), size=0.005, quantize="4")
    cli.command("export tuned --quantize 4 --out fused --backend torch").ok()
    source, name = find_model("tuned"), "model.layers.0.mlp.up_proj.weight"
    model = load_model(source, load_backend("torch", "cpu"), "float32", frozen=False)
    base = model.files.read(name)
    wanted = fused_tensors(model.files, model.lora.layers)[name].read() - base
    found = ModelFiles(find_model("fused")).read(name) - base
    assert (found * wanted).sum() / (wanted**2).sum() == pytest.approx(1, abs=0.3)
