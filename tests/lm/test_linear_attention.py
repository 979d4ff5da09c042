"""The chunked delta rule, against a loop over tokens in float64 and against both libraries."""

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.inference.decoder import Caching
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.delta_rule import CHUNK, DeltaRule
from mlxcluster.lm.footprint import Demand, Footprint
from mlxcluster.lm.weight_mapping import canonical
from tests.support import needs_mlx, tiny_models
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

ROWS, KEY_HEADS, HEADS, KEY, VALUE = 2, 2, 4, 8, 6


def inputs(tokens, gates=1, decay=0.1, spread=10.0, beta=(0, 1)):
    """Keys are one direction plus so much noise. A token's decay is e to about `-decay`."""
    random = np.random.default_rng(0)
    q, noise = random.normal(size=(2, ROWS, tokens, KEY_HEADS, KEY))
    k = random.normal(size=KEY) + spread * noise
    return [
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        random.normal(size=(ROWS, tokens, HEADS, VALUE)),
        -decay * random.uniform(size=(ROWS, tokens, HEADS, gates)) ** 8 * 9,
        random.uniform(*beta, size=(ROWS, tokens, HEADS, 1)),
        random.normal(size=(ROWS, HEADS, VALUE, KEY)),
    ]


def recurrence(q, k, v, log_decay, beta, state):
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, 2) for x in (q, k))
    ys = []
    for q_t, k_t, v_t, log_decay_t, beta_t in zip(
        *(x.unbind(1) for x in (q, k, v, log_decay, beta)), strict=True
    ):
        state = state * log_decay_t.exp()[:, :, None]
        u = beta_t * (v_t - torch.einsum("bhvk,bhk->bhv", state, k_t))
        state = state + torch.einsum("bhv,bhk->bhvk", u, k_t)
        ys.append(torch.einsum("bhvk,bhk->bhv", state, q_t))
    return torch.stack(ys, 1), state


def outputs_and_gradients(xp, f, given, put=None):
    """Under fixed random cotangents of the output and of the last state."""
    put, random = put or xp.asarray, np.random.default_rng(1)
    given = [put(x) for x in given]
    cotangents = [xp.astype(put(random.normal(size=y.shape)), xp.dtype(y)) for y in f(*given)]
    outputs, gradients = xp.vjp(f, given, cotangents)
    return [xp.to_host(x).astype(float) for x in (*outputs, *gradients)]


def in_float64(given):
    xp = load_backend("torch", "cpu")
    return outputs_and_gradients(xp, recurrence, given, xp.adopt)


def assert_close(found, expected, tolerance=2e-5):
    errors = [relative_error({0: x}, {0: y}) for x, y in zip(found, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


CASES = {
    "one token": {"tokens": 1},
    "part of a chunk": {"tokens": 23},
    "whole chunks": {"tokens": 2 * CHUNK},
    "a token more": {"tokens": 2 * CHUNK + 1},
    "decay that underflows": {"tokens": 100, "decay": 1000.0},
    "keys that are alike": {"tokens": 100, "decay": 1e-3, "spread": 0.05, "beta": (0.9, 1)},
    "negative eigenvalues": {"tokens": 100, "decay": 1e-3, "spread": 0.05, "beta": (1.5, 2)},
}


@pytest.mark.parametrize("gates", [1, KEY])
@pytest.mark.parametrize("case", CASES)
def test_chunks_give_the_recurrences_outputs_and_gradients(xp, case, gates):
    given = inputs(gates=gates, **CASES[case])
    assert_close(outputs_and_gradients(xp, DeltaRule(xp), given), in_float64(given))


def test_bfloat16_is_rounded_only_in_the_output(xp):
    given = [x.astype("bfloat16") for x in inputs(150)]
    y, state = map(xp.to_host, DeltaRule(xp)(*map(xp.asarray, given)))
    exact_y, exact_state, *_ = in_float64([x.astype(float) for x in given])
    assert (y.dtype.name, state.dtype.name) == ("bfloat16", "float32")
    np.testing.assert_allclose(y.astype(float), exact_y, rtol=2**-8, atol=1e-5)
    assert_close([state], [exact_state])


@needs_mlx
@pytest.mark.parametrize(
    ("gates", "options"),
    [((), {}), ((), {"allow_neg_eigval": True}), ((KEY,), {"lower_bound": -5})],
)
def test_mlx_lms_gates_and_masks_are_followed(gates, options):
    from mlx_lm.models import gated_delta

    from mlxcluster.backends.mlx.linear_attention import gated_delta_update

    xp, random = load_backend("mlx", "cpu"), np.random.default_rng(2)
    q, k, v, _, _, state = inputs(11)
    shapes = (ROWS, 11, HEADS, *gates), (ROWS, 11, HEADS), (HEADS, 1)[: 1 + len(gates)]
    given = [q, k, v, *(random.normal(size=x) for x in (*shapes, (HEADS, *gates))), state]
    mask = xp.asarray(random.uniform(size=(ROWS, 11)) < 0.7)

    def theirs(*arrays):
        y, state = gated_delta.gated_delta_update(*arrays, mask, use_kernel=False, **options)
        return y * mask[..., None, None], state  # As its kernel leaves them.

    def ours(*arrays):
        return gated_delta_update(DeltaRule(xp, 4), *arrays, mask, use_kernel=False, **options)

    assert_close(*(outputs_and_gradients(xp, f, given) for f in (ours, theirs)))


@pytest.mark.parametrize("gates", [1, KEY])
def test_transformers_arguments_are_followed(gates):
    from mlxcluster.backends.torch.linear_attention import chunk_gated_delta_rule

    file, name = "qwen3_5", "torch_chunk_gated_delta_rule"
    if gates > 1:
        file, name = "kimi_linear", "chunk_kimi_delta_attention"
    theirs = getattr(pytest.importorskip(f"transformers.models.{file}.modeling_{file}"), name)
    xp, (q, k, v, g, beta, state) = load_backend("torch", "cpu"), inputs(70, gates)
    q, k = (3 * x.repeat(HEADS // KEY_HEADS, 2) for x in (q, k))
    given = [q, k, v, g.squeeze(), beta.squeeze(), state.swapaxes(2, 3)]

    def through(f, *rule):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return outputs_and_gradients(
            xp, lambda *x: f(*rule, *x[:-1], initial_state=x[-1], **options), given
        )

    assert_close(through(chunk_gated_delta_rule, DeltaRule(xp)), through(theirs))


def test_a_model_trains_in_chunks_with_transformers_gradient(tiny, xp, monkeypatch):
    """The shared prompt and its completions each take several chunks."""
    model, params = load(folder := tiny("qwen3_5_text"), xp, lora_rank=0)
    prompt, completions = list(range(30, 170)), [list(range(200, 130, -1)), [7, 8, 9]]
    torch_log_probs(reference := with_transformers(folder), prompt, completions).sum().backward()
    kind = find_model(str(folder)).model_type
    theirs = {canonical(kind, name): x for name, x in torch_grads(reference).items()}
    lengths, call = set(), DeltaRule.__call__
    monkeypatch.setattr(DeltaRule, "__call__", lambda *x: lengths.add(x[1].shape[1]) or call(*x))
    for model.recomputes in (False, True):
        ours = our_grads(model, params, as_data(prompt, completions))
        assert max(relative_error({0: ours[name]}, {0: theirs[name]}) for name in ours) < 1e-3
    assert lengths == {139, 70}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_probe_keeps_the_librarys_rule_if_ours_is_wrong(tiny, xp, dtype, monkeypatch, caplog):
    """This fault spoils the state that a chunk passes on, which one chunk would not show."""
    right, params = load(tiny("qwen3_5_text"), xp, dtype)
    assert right.predictor.stage.delta_rule
    expected = our_log_probs(right, params)
    monkeypatch.setattr(DeltaRule, "_eye", lambda self, size: self.xp.zeros((size, size)) - 1)
    model, params = load(tiny("qwen3_5_text"), xp, dtype)
    stage = model.predictor.stage
    assert (stage.delta_rule, stage.caching) == (None, Caching.HYBRID)
    assert "other results in chunks" in caplog.text
    if dtype == "float32":
        np.testing.assert_allclose(our_log_probs(model, params), expected, atol=1e-4)


def test_torch_keeps_only_the_inputs_for_the_backward_pass():
    from mlxcluster.backends.torch.linear_attention import chunk_gated_delta_rule

    xp, kept = load_backend("torch", "cpu"), []
    given = [xp.asarray(x).requires_grad_() for x in inputs(100)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        chunk_gated_delta_rule(DeltaRule(xp), *given[:-1])
    assert kept == [x.numel() for x in given]


@needs_mlx
def test_memory_is_within_the_estimate_and_a_quarter_of_the_loops(tmp_path):
    """With Qwen3.5's head sizes."""
    import mlx.core as mx

    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny_models.build("qwen3_5_text", tmp_path, **heads)
    model, params = load(folder, load_backend("mlx", "cpu"))
    stage = model.predictor.stage

    def peak():
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        our_grads(model, params, as_data([1], [list(range(128))]))
        return mx.get_peak_memory() - before

    sizes = {"prompts": 1, "rows": 1, "prompt_tokens": 0, "row_tokens": 128, "micro_batch": 1}
    whole = Footprint(Demand(source=stage.source, tuning=ModelSettings(), **sizes), "float32")
    estimate = whole.of(whole.whole, stage.caching).learning(0, 1, 128, False)
    assert estimate / 2 < (in_chunks := peak()) < estimate
    stage.delta_rule = None
    assert in_chunks < peak() / 4
