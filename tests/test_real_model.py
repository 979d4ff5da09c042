"""SmolLM2-135M-Instruct, downloaded from the hub."""

import numpy as np
import pytest

from evaluation.judges import options
from mlxcluster.cli import export_checks
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSettings, find_model
from tests.support import needs, needs_mlx
from tests.support.language_models import (
    load,
    mlx_log_probs,
    our_log_probs,
    torch_log_probs,
    with_transformers,
)
from tests.support.llama_cpp import llama_server, needs_llama_cpp
from tests.support.runs import completions, read, steps, write_rows

pytestmark = pytest.mark.real_model


def downloaded(name):
    try:
        return find_model(name).fetch_all()
    except InputError as error:
        pytest.skip(str(error))


def test_distilgpt2_as_published(xp):
    folder = downloaded("distilbert/distilgpt2")
    expected = torch_log_probs(with_transformers(folder)).detach()
    np.testing.assert_allclose(our_log_probs(*load(folder, xp)), expected, atol=1e-3)


@needs_mlx
@needs("peft")
def test_a_mixed_fleet_equals_one_process_and_both_libraries_load_its_adapter(cli):
    import mlx.core as mx
    import mlx_lm

    from mlxcluster.arrays import load_backend

    folder = downloaded(ModelSettings.model)
    flags = "train --steps 1 --group-size 4 --max-tokens 12 --val-examples 0 --dtype fp32"
    flags += " --lr 0.003"  # So that one step changes far more than the tolerance below.
    cli.run(f"{flags} --backend torch --out alone".split()).ok()
    cli.run(f"{flags} --local mlx,torch --out mixed".split()).ok()
    assert completions("mixed") == completions("alone")
    assert steps("mixed")[0]["grad_norm"] == pytest.approx(steps("alone")[0]["grad_norm"], rel=1e-3)

    xp, adapter = load_backend("torch", "cpu"), "mixed/latest/adapters"
    ours = our_log_probs(*load("mixed/latest", xp))
    assert abs(ours - our_log_probs(*load(folder, xp))).max() > 0.02
    with_peft = torch_log_probs(with_transformers(folder, adapter)).detach()
    model = mlx_lm.load(str(folder), adapter_path=adapter)[0]
    model.set_dtype(mx.float32)
    np.testing.assert_allclose([with_peft, mlx_log_probs(model)], [ours, ours], atol=2e-3)


@needs_llama_cpp
def test_our_export_in_llama_cpps_server_is_a_judge(cli, monkeypatch):
    monkeypatch.setattr(export_checks, "PROBES", 1)
    monkeypatch.setattr(options, "REPLY_TOKENS", 32)  # So small a judge rambles to the limit.
    cli.command(
        f"export {downloaded(ModelSettings.model)} --format gguf --quantize q8_0 --out m.gguf"
    ).ok()
    write_rows(
        "given.jsonl", [{"prompt": "The cat sat on the mat all day.", "generated": "A cat sat."}]
    )
    with llama_server("m.gguf") as url:
        cli.command(
            f"eval summarization --summaries given.jsonl --judge-base-url {url}/v1 --out out"
        ).ok()
    summary = read("out/summary.json")
    assert summary["judge_methods"] == {"logprobs": 4}
    assert 0 < summary["composite"] < 4
