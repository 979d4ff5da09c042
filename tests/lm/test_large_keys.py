"""Qwen2's keys have a bias in the hundreds, so attention's scores need float32."""

import importlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlxcluster.lm.datum import cross_entropy
from tests.support import tiny_models
from tests.support.backends import on_all_paths
from tests.support.language_models import (
    as_data,
    load,
    mlx_log_probs,
    torch_log_probs,
    with_transformers,
)

PROMPT = list(range(40, 60))
COMPLETIONS = np.random.default_rng(0).integers(30, 250, (8, 60)).tolist()


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    """Its folder, its log-probabilities in float32, and transformers' mean error in bfloat16."""
    from transformers import AutoModelForCausalLM

    folder = tiny_models.build("qwen2", tmp_path_factory.mktemp("qwen2"), "bfloat16")
    weights = load_file(file := folder / "model.safetensors")
    for name in (name for name in weights if name.endswith("k_proj.bias")):
        weights[name].view(-1, 4)[:, -1] = 100  # In the slowest rotations, as in the real model.
    save_file(weights, file, {"format": "pt"})
    library = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    library.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
    with torch.no_grad():
        exact = torch_log_probs(with_transformers(folder), PROMPT, COMPLETIONS)
        error = (torch_log_probs(library, PROMPT, COMPLETIONS) - exact).abs().mean()
    return folder, exact.numpy(), error.item()


@on_all_paths
def test_log_probabilities_are_as_near_to_float32s_as_the_librarys(qwen2, xp):
    """The two round in different orders, which alone moves the mean error a little."""
    folder, exact, theirs = qwen2
    model, params = load(folder, xp, "bfloat16")
    shared = as_data(PROMPT, COMPLETIONS)
    apart = [datum._replace(shared_prefix=0) for datum in shared]
    found = [model.forward_backward(params, x, cross_entropy).log_probs for x in (shared, apart)]
    found.append(model.at(params).log_probs(shared))
    errors = [np.abs(np.concatenate(log_probs) - exact).mean() for log_probs in found]
    if xp.name == "mlx" and not xp.as_cpu:
        # Scoring is left to MLX's fused kernel, which a CPU that stands in for a GPU lacks.
        library = importlib.import_module("mlx_lm.utils").load_model(folder)[0]
        own = mlx_log_probs(lambda x: xp.astype(library(x), "float32"), PROMPT, COMPLETIONS)
        assert errors.pop() < 1.02 * np.abs(own - exact).mean()
    assert max(errors) < 1.02 * theirs


@on_all_paths
@pytest.mark.parametrize("queries", [1, 24])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_rounds_only_its_result(xp, queries, has_sinks):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(1, 2, t, 16)) for t in (queries, 24, 24))
    q[..., 0], k[..., 0] = 8, 100
    given = [x.astype("bfloat16") for x in (q, k, v, np.array([200, 202.0]))]
    q, k, v, sinks = (x.astype(np.float64) for x in given)
    weights = np.exp(q @ k.swapaxes(-1, -2) / 4) * np.tri(queries, 24, 24 - queries)
    total = weights.sum(-1, keepdims=True) + has_sinks * np.exp(sinks)[:, None, None]
    *operands, sinks = map(xp.asarray, given)
    found = xp.to_host(xp.attention(*operands, sinks_h=sinks if has_sinks else None))
    np.testing.assert_allclose(found.astype(np.float64), weights / total @ v, atol=0.02)
