"""Architectures that break an assumption which holds for most. Each is right, or is refused."""

from pathlib import Path

import numpy as np
import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError
from mlxcluster.inference.decoder import Caching
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.datum import cross_entropy
from mlxcluster.models.pretrained import Pretrained
from mlxcluster.models.segments import Context
from tests.support.language_models import (
    as_data,
    load,
    our_grads,
    our_log_probs,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)
from tests.support.runs import steps

pytest.importorskip("mlx_lm")

from scripts.tiny_config import save_tiny

TORCH = load_backend("torch", "cpu")
LONG = list(range(40, 56))


def by_segments(folder):
    """The loss, as `fsdp` computes it."""
    source, settings = find_model(str(folder)), ModelSettings(lora_rank=0)
    language = Pretrained(source, settings, cross_entropy, TORCH, "float32", tokens=16, seed=0)
    language.check_start()
    model = language.model
    context, x = Context(TORCH, as_data(), False), None
    for segment in model.segments:
        weights = {name: TORCH.asarray(model.initial(name)) for name in segment.tensors}
        x, sums, *_ = segment.forward(context, weights, x)
    return sums["loss"].item()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("bert", {}), ("bert-generation", {}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_model_that_sees_later_tokens_is_refused(tmp_path, kind, keys):
    save_tiny(kind, tmp_path, **keys)
    for run in (by_segments, lambda folder: load(folder, TORCH)):
        with pytest.raises(InputError, match="not a causal language model"):
            run(tmp_path)


def test_a_sharded_run_refuses_it_before_the_first_step(cli):
    save_tiny("gemma3_text", Path("encoder"), use_bidirectional_attention=True)
    flags = "--algo sft --model encoder --data posts.jsonl --parallel fsdp --out run"
    cli.command(f"train {flags} --backend torch").fails(2, "not a causal language model")
    assert not steps("run")


@pytest.mark.parametrize(
    ("kind", "caching"),
    [
        ("recurrent_gemma", Caching.NONE),  # Its layers hold their own state.
        ("openai-gpt", Caching.NONE),  # It ignores a cache.
        ("diffllama", Caching.LIBRARY),  # Two sets of values for its keys.
        ("blenderbot-small", Caching.LIBRARY),  # It takes its positions from the cache.
        ("qwen2_moe", Caching.PACKED),  # It makes an odd mask, and does not use it.
    ],
)
def test_the_way_of_caching_does_not_hang_on_the_tolerance(tmp_path, monkeypatch, kind, caching):
    monkeypatch.setattr("mlxcluster.lm.probe.TOLERANCE", {"float32": np.inf})
    model, _ = load(save_tiny(kind, tmp_path), TORCH)
    assert model.predictor.stage.caching is caching


def test_recomputed_blocks_size_their_mask_by_a_cache_of_their_own(tmp_path):
    model, params = load(save_tiny("deepseek_v32", tmp_path), load_backend("mlx", "cpu"))
    at_once, model.recomputes = our_grads(model, params, as_data(LONG)), True
    assert relative_error(our_grads(model, params, as_data(LONG)), at_once) < 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window_pattern": "LG"},  # As on the hub.
        {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    ],
)
def test_exaone_has_its_local_layers_on_mlx(tmp_path, keys):
    model, params = load(save_tiny("exaone4", tmp_path, **keys), load_backend("mlx", "cpu"))
    expected = torch_log_probs(with_transformers(tmp_path), LONG).detach().numpy()
    assert np.abs(our_log_probs(model, params, LONG) - expected).max() < 1e-3


def test_weights_that_blocks_share_get_the_gradient_of_each(tmp_path):
    model, params = load(save_tiny("zamba2", tmp_path), TORCH, lora_rank=0, grad_checkpoint=True)
    reference = with_transformers(tmp_path)
    torch_log_probs(reference).sum().backward()
    assert relative_error(our_grads(model, params), torch_grads(reference)) < 1e-3
    with pytest.raises(InputError, match="cannot be split"):
        by_segments(tmp_path)


def test_segments_are_refused_where_a_block_needs_more_of_the_one_before(tmp_path):
    with pytest.raises(InputError, match="cannot be split"):
        by_segments(save_tiny("zaya", tmp_path))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen4_text", {}),  # They are larger than the head itself.
        ("phi", {"tie_word_embeddings": True}),  # Only its bias is the head's own.
        ("modernbert-decoder", {}),  # A layer of its own comes before the tied one.
    ],
)
def test_a_head_gets_the_embeddings_that_it_needs(tmp_path, kind, keys):
    expected = -torch_log_probs(with_transformers(save_tiny(kind, tmp_path, **keys))).sum()
    assert by_segments(tmp_path) == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "bits", "overrides"),
    [
        ("sarvam_moe", None, {}),  # A stored tensor is split by the shapes of the model's own.
        ("deepseek_v4", None, {}),  # A block-diagonal linear layer.
        ("aria_text", 8, {}),  # Its experts are packed along their outputs.
        ("jetmoe", 8, {"kv_channels": 16}),  # It takes a view of a weight.
        ("llama4_text", 8, {}),  # Its backward pass keeps a packed weight.
    ],
)
def test_layers_of_other_kinds_score_and_train(tmp_path, kind, bits, overrides):
    model, params = load(save_tiny(kind, tmp_path, **overrides), TORCH, quantize=bits)
    expected = torch_log_probs(with_transformers(tmp_path)).detach().numpy()
    trained = np.concatenate(model.forward_backward(params, as_data(), cross_entropy).log_probs)
    for found in (trained, our_log_probs(model, params)):
        assert np.abs(found - expected).mean() < (0.1 if bits else 1e-4)
