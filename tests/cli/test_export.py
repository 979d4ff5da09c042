"""Exports are loaded by the programs that they are for."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from mlxcluster.arrays import load_backend
from tests.support import BACKENDS, needs_mlx, tiny_models
from tests.support.disks import write
from tests.support.language_models import (
    load,
    mlx_log_probs,
    nudged,
    our_log_probs,
    torch_log_probs,
    with_transformers,
)
from tests.support.llama_cpp import llama_server, needs_llama_cpp, post

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def adapter(base, backend="torch", size=0.1):
    """Saves one in `tuned`, and gives its log-probabilities."""
    xp = load_backend(backend, "cpu")
    model, params = load(base, xp)
    params = nudged(xp, params, size)
    Path("tuned").mkdir()
    model.tuning.save(params, Path("tuned"))
    return our_log_probs(model, params)


def loss_change(result):
    return float(re.search(r"unfused \((\S+),", result.out)[1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_transformers_loads_the_fused_model(cli, tiny, backend, family):
    expected = adapter(tiny(family))
    assert (
        abs(loss_change(cli.command(f"export tuned --out fused --backend {backend}").ok())) < 1e-4
    )
    np.testing.assert_allclose(
        torch_log_probs(with_transformers("fused")).detach(), expected, atol=2e-4
    )
    cli.command("export tuned --out fused").fails(2, "fused is not empty")


def test_what_only_lies_in_the_base_models_folder_is_not_exported(cli, tiny):
    base = Path(shutil.copytree(tiny("llama"), "base"))
    own = {file.name for file in base.iterdir()}
    (base / "credentials.json").write_text("{}")
    adapter(base.absolute())
    cli.command("export tuned --out fused").ok()
    assert {file.name for file in Path("fused").iterdir()} == own


@needs_mlx
@pytest.mark.parametrize("quantized", [False, True])
def test_mlx_lm_loads_the_fused_model(cli, tiny, quantized):
    import mlx_lm

    cli.command(f"export {tiny('llama')} --out plain").ok()
    mlx_lm.convert("plain", "base", quantize=quantized, q_group_size=32, dtype="float32")
    expected = adapter("base", "mlx")
    cli.command("export --model tuned --out fused --backend mlx").ok()
    np.testing.assert_allclose(mlx_log_probs(mlx_lm.load("fused")[0]), expected, atol=2e-4)


def test_rounding_that_swamps_the_update_is_reported(cli, tiny):
    adapter(tiny("llama"), size=1e-4)
    assert "Rounding" not in cli.command("export tuned --out exact").ok().err
    rounded = cli.command("export tuned --out rounded --dtype bf16").ok()
    assert "Rounding changes this model" in rounded.err
    assert loss_change(rounded) != 0


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "config", "flags", "tolerance"),
    [
        ("llama", {}, "", 0.02),
        ("llama", {"rope_parameters": LLAMA_3}, "--dtype fp16", 0.02),
        ("llama", {}, "--quantize q8_0", 0.2),
        ("qwen2", {}, "", 0.02),
        ("qwen3", {}, "", 0.02),
        ("lfm2", {"conv_bias": False}, "", 0.02),
        ("gpt2", {}, "", 0.02),
    ],
)
def test_llama_cpp_gives_our_probabilities(cli, tmp_path, family, config, flags, tolerance):
    adapter(tiny_models.build(family, tmp_path / "base", **config))
    cli.command("export tuned --out fused").ok()
    cli.command(f"export tuned --format gguf --out model.gguf {flags}").ok()
    text = "<|im_start|>It's 42 °C in Zürich, and a long way to the next word."
    prompt = AutoTokenizer.from_pretrained("fused").encode(text)
    expected = with_transformers("fused")(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)

    with llama_server("model.gguf") as url:
        assert post(f"{url}/tokenize", {"content": text})["tokens"] == prompt
        options = {"n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}
        reply = post(f"{url}/completion", {"prompt": prompt, **options})
        template = post(f"{url}/props")["chat_template"]
    top = reply["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == 10
    theirs = [token["logprob"] for token in top]
    np.testing.assert_allclose(
        theirs, expected[[token["id"] for token in top]].detach(), atol=tolerance
    )
    assert family == "gpt2" or template == tiny_models.CHAT_TEMPLATE


def test_the_modelfile_has_the_runs_system_prompt_as_text(cli):
    cli.train("""--system-prompt 'Say \"\"\"\nFROM evil "hi"'""").ok()
    cli.command("export run --format gguf --quantize q8_0").ok()
    folder = Path("exports/run-step-000003")
    text = (folder / "Modelfile").read_text()
    assert text.startswith("FROM ./run-step-000003-q8_0.gguf\nTEMPLATE")
    assert text.endswith('SYSTEM """Say \'\'\'\nFROM evil "hi" """\n')
    assert sorted(path.name for path in folder.iterdir()) == [
        "Modelfile",
        "run-step-000003-q8_0.gguf",
    ]


def test_an_export_leaves_a_users_draft_alone(cli, tiny):
    write(mine := {"out/.draft/chapter.md": "mine", "out/Modelfile": "FROM mine"})
    cli.command(f"export {tiny('llama')} --format gguf --out out/a.gguf").ok()
    assert sorted(x.name for x in Path("out").iterdir()) == [
        ".draft",
        "Modelfile",
        "a.Modelfile",
        "a.gguf",
    ]
    assert {name: Path(name).read_text() for name in mine} == mine
    write({"hidden/.draft/chapter.md": "mine"})
    cli.command(f"export {tiny('llama')} --out hidden").fails(2, "hidden is not empty")


def test_what_cannot_be_exported_is_refused_with_another_way(cli, tiny):
    cli.command(f"export {tiny('gemma2')} --format gguf").fails(2, "convert_hf_to_gguf.py")
    cli.command(f"export {tiny('llama')} --quantize q8_0").fails(2, "--format gguf")
    cli.command("export").fails(2, "Name what to export")
    assert not Path("exports").exists()
