"""Exports are loaded by the programs that they are for."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

from mlxcluster.arrays import load_backend
from mlxcluster.lm import export_folder
from mlxcluster.lm.backend import load_errors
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
from tests.support.matrices import long_matrix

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


@pytest.mark.sampled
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
    mlx_lm.convert("plain", "base", quantize=quantized, q_group_size=32, dtype="bfloat16")
    expected = adapter("base", "mlx")
    cli.command("export --model tuned --out fused --backend mlx").ok()
    np.testing.assert_allclose(mlx_log_probs(mlx_lm.load("fused")[0]), expected, atol=2e-4)


@needs_mlx
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("qwen3_moe", "mlx"),
        ("deepseek_v3", "torch"),
        pytest.param("qwen3_5_moe", "mlx", marks=long_matrix),
        ("gpt_oss", "torch"),
    ],
)
def test_both_libraries_load_an_exported_mixture(cli, tmp_path, family, backend):
    import mlx_lm

    plain_rope = {"rope_scaling": None, "rope_parameters": LLAMA_3} if family == "gpt_oss" else {}
    expected = adapter(tiny_models.build(family, tmp_path / "base", **plain_rope))
    result = cli.command(f"export tuned --out fused --backend {backend}").ok()
    assert "mlx-lm and transformers" in result.out
    found = torch_log_probs(with_transformers("fused")).detach()
    np.testing.assert_allclose(found, expected, atol=2e-4)
    np.testing.assert_allclose(mlx_log_probs(mlx_lm.load("fused")[0]), expected, atol=2e-4)


@needs_mlx
def test_a_multimodal_model_without_its_vision_tower_is_exported_as_text(cli, tmp_path):
    import mlx_lm

    base = tiny_models.build("gemma4", tmp_path / "hub", style="hub")
    mlx_lm.convert(str(base), "base")
    result = cli.command("export base --out fused").ok()
    assert "mlx-lm and transformers" in result.out
    found, expected = (torch_log_probs(with_transformers(x)).detach() for x in ("fused", base))
    np.testing.assert_allclose(found, expected, atol=2e-4)


@needs_mlx
def test_a_library_that_does_not_load_the_export_is_named(cli, tmp_path):
    tiny_models.build("gpt2", tmp_path / "base", tie_word_embeddings=False)
    result = cli.command("export base --out fused --backend torch").ok()
    assert "mlx-lm does not load it" in result.err
    assert re.search("Loads in.? +transformers", result.out)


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
    cli.command(f"export {tiny('llama')} --quantize q8_0").fails(2, "--format gguf")
    cli.command("export").fails(2, "Name what to export")
    assert not Path("exports").exists()


@needs_llama_cpp
def test_llama_cpp_stops_at_an_end_of_turn_that_only_the_generation_config_names(cli, tmp_path):
    base = tiny_models.build("llama", tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    tokenizer.chat_template = tiny_models.CHAT_TEMPLATE.replace("<|im_end|>", "<|over|>")
    tokenizer.save_pretrained(base)
    [end] = tokenizer.encode("<|over|>")
    ends = [*tiny_models.MORE_ENDS, end]
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    cli.command("export base --format gguf --out model.gguf").ok()
    with llama_server("model.gguf") as url:
        options = {"n_predict": 5, "logit_bias": [[end, 100]]}
        assert post(f"{url}/completion", {"prompt": "a", **options})["stop_type"] == "eos"
    assert 'PARAMETER stop """<|over|>"""' in Path("Modelfile").read_text()


def test_the_modelfile_has_the_templates_own_system_prompt(cli, tiny):
    default = "<|im_start|>system\nBe {{ '{{' }}.<|im_end|>\n"
    opening = "{% if messages[0].role != 'system' %}" + default + "{% endif %}"
    Path("chat.jinja").write_text(opening + tiny_models.CHAT_TEMPLATE)
    flags = "--format gguf --out a.gguf --chat-template chat.jinja"
    cli.command(f"export {tiny('llama')} {flags}").ok()
    text = Path("Modelfile").read_text()
    assert text.endswith('SYSTEM """Be {{."""\n')
    assert '{{ else }}<|im_start|>system\nBe {{ "\\x7b" }}{.<|im_end|>\n<|im_start|>user\n' in text


def test_another_architecture_gets_a_folder_and_the_converters_command(cli, tiny):
    result = cli.command(f"export {tiny('gemma2')} --format gguf --quantize q8_0 --out a.gguf").ok()
    command = f"convert_hf_to_gguf.py {Path.cwd() / 'a'} --outfile {Path.cwd() / 'a.gguf'}"
    assert f"{command} --outtype q8_0" in result.out
    assert with_transformers("a").config.architectures == ["Gemma2ForCausalLM"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_large_export_is_sharded_and_a_missing_tensor_shows(cli, tiny, family, monkeypatch):
    monkeypatch.setattr(export_folder, "SHARD_BYTES", 40_000)
    cli.command(f"export {tiny(family)} --out fused --backend torch").ok()
    expected = torch_log_probs(with_transformers(tiny(family))).detach()
    np.testing.assert_allclose(
        torch_log_probs(with_transformers("fused")).detach(), expected, atol=1e-5
    )
    assert not any(load_errors(Path("fused"), ["mlx", "torch"]).values())

    index = json.loads(Path("fused/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 3
    first = Path("fused", index["model.embed_tokens.weight"])
    tensors = load_file(first)
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, first, {"format": "pt"})
    errors = load_errors(Path("fused"), ["mlx", "torch"])
    assert all("embed_tokens" in error for error in errors.values())
