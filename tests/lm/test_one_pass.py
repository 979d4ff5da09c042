"""The gradient as a GPU takes it: packed, in buckets, compiled, and within its memory estimate."""

import numpy as np
import pytest

from mlxcluster.lm.datum import Datum, cross_entropy
from mlxcluster.lm.packing import bucket
from tests.grpo.parts import objective_of
from tests.support import needs, needs_mlx, tiny_models
from tests.support.backends import backend_named, on_gpu_paths
from tests.support.language_models import (
    as_data,
    load,
    nudged,
    our_grads,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)


def chats(*lengths):
    """With turns of five tokens, every other one trained."""
    return [
        Datum([30 + (n + 7 * i) % 200 for i in range(n)], [i % 10 >= 5 for i in range(n)])
        for n in lengths
    ]


def assert_as_transformers(model, params, reference, data):
    reference.zero_grad()
    each = [torch_log_probs(reference, d.tokens[:1], [d.tokens[1:]])[d.loss_mask[1:]] for d in data]
    (loss := -sum(x.sum() for x in each)).backward()
    grads, sums, log_probs = model.forward_backward(params, data, cross_entropy, 1.0, len(data))
    assert sums == {"loss": pytest.approx(loss.item(), rel=1e-5)}
    for found, expected in zip(log_probs, each, strict=True):
        np.testing.assert_allclose(found, expected.detach(), atol=2e-4)
    ours = {name: model.xp.to_host(x) for name, x in grads.items()}
    assert relative_error(ours, torch_grads(reference)) < 1e-4


def count_calls(model, monkeypatch):
    calls, run = [], model.predictor.stage.run
    monkeypatch.setattr(
        model.predictor.stage, "run", lambda *x, **y: calls.append(1) or run(*x, **y)
    )
    return calls


def test_buckets_are_few_and_waste_little():
    sizes = range(64, 8193)
    assert len({*map(bucket, sizes)}) == 15
    assert all(size <= bucket(size) < 1.5 * size for size in sizes)


@needs("peft")
@on_gpu_paths
@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_padding_counts_for_nothing_and_a_bucket_is_traced_once(
    tiny, xp, tmp_path, monkeypatch, family
):
    model, first = load(tiny(family), xp)
    model.tuning.save(params := nudged(xp, first), tmp_path)
    reference = with_transformers(tiny(family), tmp_path / "adapters")
    calls = count_calls(model, monkeypatch)
    for lengths in [(33, 12, 7), (9, 27, 20)]:
        assert_as_transformers(model, params, reference, chats(*lengths))
    assert len(calls) == (1 if xp.compile else 2)
    assert_as_transformers(model, params, reference, chats(150, 140, *range(6, 13)))
    assert_as_transformers(model, params, reference, as_data(list(range(40, 110))))


@on_gpu_paths
def test_rows_whose_scores_are_made_again_and_a_row_as_long_as_the_context(tiny, xp, tmp_path):
    short = tiny_models.build("lfm2", tmp_path, max_position_embeddings=70)
    for folder, data in [(tiny("mistral_v1"), chats(600, 20)), (short, chats(70, 8))]:
        assert_as_transformers(*load(folder, xp, lora_rank=0), with_transformers(folder), data)


@needs_mlx
def test_a_model_that_cannot_be_traced_runs_uncompiled(tiny):
    from mlxcluster.backends.mlx.patching import wrap

    model, params = load(tiny("llama"), backend_named("mlx-as-gpu"), lora_rank=0)
    wrap(model.predictor.stage.model.layers[0].mlp, lambda mlp, x: mlp(x) if x.any().item() else x)
    for _ in range(2):
        assert_as_transformers(model, params, with_transformers(tiny("llama")), chats(20, 9))


@needs_mlx
@pytest.mark.parametrize(("prompt", "rows", "length"), [(0, 8, 130), (0, 2, 512), (200, 8, 70)])
def test_the_estimate_bounds_what_mlx_allocates(tiny, prompt, rows, length):
    import mlx.core as mx

    model, params = load(tiny("llama"), backend_named("mlx-as-gpu"), "bfloat16")
    stage = objective_of(model, params, tiny("llama"), 1).budget._rooms[0].footprint
    data = as_data([40] * (prompt + 1), [[50] * length] * rows)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    our_grads(model, params, data, micro_batch=rows)
    estimate = stage.learning(prompt, rows, length, False)
    assert estimate / 4 < mx.get_peak_memory() - before < estimate
