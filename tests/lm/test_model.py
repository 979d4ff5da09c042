"""Every family on every backend, against transformers run one sequence at a time."""

import importlib.util

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.backends.cpu.compiled_twin import CompiledTwin
from mlxcluster.errors import InputError
from mlxcluster.lm import Sampling
from mlxcluster.lm.sampling import draw
from mlxcluster.lm.shared_prompt import SharedPromptDecoder
from tests.support import BACKENDS, needs, needs_kernels, needs_mlx, tiny_models
from tests.support.language_models import (
    COMPLETIONS,
    PROMPT,
    load,
    nudged,
    our_log_probs,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)
from tests.support.ranks import on_ranks
from tests.support.tiny_models import FAMILIES, MORE_ENDS, SHARED_PROMPT_FAMILIES

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
@pytest.mark.parametrize("prompt", [PROMPT * 20, PROMPT[:2], PROMPT[:1]])
def test_log_probabilities(tiny, xp, family, prompt):
    model, params = load(tiny(family), xp)
    assert isinstance(model.predictor.decoder, SharedPromptDecoder) == (
        family in SHARED_PROMPT_FAMILIES
    )
    expected = torch_log_probs(with_transformers(tiny(family)), prompt, temperature=0.7).detach()
    np.testing.assert_allclose(
        our_log_probs(model, params, prompt, temperature=0.7), expected, atol=1e-4
    )


@every_family
@pytest.mark.parametrize(("micro_batch", "way"), [(4, ""), (1, ""), (4, "sampled"), (3, "again")])
@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=needs("peft"))])
def test_gradients_at_any_micro_batch(tiny, xp, tmp_path, family, micro_batch, way, rank):
    """Also after sampling, whose reading of the prompt is reused, and with blocks run again."""
    again = way == "again" and family in SHARED_PROMPT_FAMILIES
    model, first = load(tiny(family), xp, lora_rank=rank, grad_checkpoint=again)
    params = nudged(xp, first)
    model.sample(params if way == "sampled" else first, [PROMPT], [[Stream()]], Sampling(1, ()))
    model.tuning.save(params, tmp_path)
    saved = (tiny(family), tmp_path / "adapters") if rank else (tmp_path,)
    reference = with_transformers(*saved)
    (torch_log_probs(reference) ** 2).sum().backward()

    def loss(log_probs):
        return xp.sum(log_probs * log_probs), {}

    batches = [(COMPLETIONS[i : i + micro_batch], loss) for i in range(0, 4, micro_batch)]
    grads, _ = model.gradient(params, PROMPT, batches, 1.0)
    ours = {name: xp.to_host(grad) for name, grad in grads.items()}
    assert relative_error(ours, torch_grads(reference)) < 1e-4


@every_family
@pytest.mark.parametrize("saved_as", ["float32", "bfloat16"])
def test_batched_sampling_equals_a_plain_loop_without_a_cache(tiny, xp, tmp_path, family, saved_as):
    """Weights that were saved as bfloat16 are decoded by the CPU kernels."""
    has_peft = importlib.util.find_spec("peft")
    model, params = load(tiny(family, saved_as), xp)
    params = nudged(xp, params) if has_peft else params
    model.tuning.save(params, tmp_path)
    prompts, sizes = [PROMPT, PROMPT[3:], PROMPT[:1]], [3, 2, 3]
    sampling = Sampling(10, set(MORE_ENDS), 0.8, top_p=0.9, scored=True)
    streams = [[Stream(p, g) for g in range(size)] for p, size in enumerate(sizes)]
    groups = model.sample(params, prompts, streams, sampling)

    reference = with_transformers(tiny(family, saved_as), has_peft and tmp_path / "adapters")
    cpu = load_backend("torch", "cpu")
    for p, g in [(p, g) for p, size in enumerate(sizes) for g in range(size)]:
        tokens, stream = [], Stream(p, g)
        while len(tokens) < 10 and not (tokens and tokens[-1] in MORE_ENDS):
            logits = reference(torch.tensor([prompts[p] + tokens])).logits[:, -1].detach()
            tokens += draw(cpu, logits, [stream], sampling).tolist()
        assert groups[p][g].tokens == tokens
        full_softmax = torch_log_probs(reference, prompts[p], [tokens], 0.8).detach()
        np.testing.assert_allclose(groups[p][g].log_probs, full_softmax, atol=1e-4)
    assert len({len(row.tokens) for group in groups for row in group}) > 1, "no row ended early"


@needs_kernels
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "lfm2"])
def test_the_kernels_decode_long_rows_with_the_newest_adapter(tiny, backend, family):
    """Past the first sizes of the rows' cache and of the table of rotations."""
    model, first = load(tiny(family, "bfloat16"), xp := load_backend(backend, "cpu"))
    assert isinstance(model.predictor.network.twin(compiled=True), CompiledTwin)
    sampling, prompt = Sampling(70, (), scored=True), PROMPT[:3]
    for params in (first, nudged(xp, first)):
        [rows] = model.sample(params, [prompt], [[Stream(0), Stream(1)]], sampling)
        [expected] = model.log_probs(params, prompt, [[row.tokens for row in rows]], 1.0)
        found = [x for row in rows for x in row.log_probs]
        np.testing.assert_allclose(found, xp.to_host(expected), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_would_be_rounded_or_that_train_are_not_copied(tiny, backend):
    for saved_as, rank in [("float32", 4), ("float16", 4), ("bfloat16", 0)]:
        model, _ = load(tiny("llama", saved_as), load_backend(backend, "cpu"), lora_rank=rank)
        assert not isinstance(model.predictor.network.twin(compiled=True), CompiledTwin)


def test_an_mlp_that_is_not_swiglu_is_left_to_torch(tmp_path):
    folder = tiny_models.build("llama", tmp_path, "bfloat16", hidden_act="gelu")
    model, params = load(folder, load_backend("torch", "cpu"))
    [[row]] = model.sample(params, [PROMPT], [[Stream()]], Sampling(5, (), scored=True))
    expected = torch_log_probs(with_transformers(folder), PROMPT, [row.tokens]).detach()
    np.testing.assert_allclose(row.log_probs, expected, atol=1e-4)


@needs("peft")
@pytest.mark.parametrize("again", [False, True])
def test_lora_on_the_last_block_of_a_tuned_model_over_several_chunks(tiny, xp, tmp_path, again):
    completions = [list(range(30, 130)), [7], list(range(100, 250))]
    for stage, (base, layers) in enumerate([(tiny("llama"), None), (tmp_path / "0/adapters", 1)]):
        model, params = load(base, xp, lora_layers=layers, grad_checkpoint=again)
        params = nudged(xp, params, seed=stage)
        (tmp_path / str(stage)).mkdir()
        model.tuning.save(params, tmp_path / str(stage))
    assert all(".layers.1." in name for name in params)
    assert model.tuning.load(tmp_path / "1").keys() == params.keys()

    def loss(log_probs):
        return xp.sum(log_probs * log_probs), {"log_probs": log_probs}

    model.sample(params, [PROMPT], [[Stream()]], Sampling(1, ()))
    grads, [extras] = model.gradient(params, PROMPT, [(completions, loss)], 0.7)
    reference = with_transformers(tiny("llama"), tmp_path / "1/adapters")
    expected = torch_log_probs(reference, PROMPT, completions, 0.7)
    (expected**2).sum().backward()
    np.testing.assert_allclose(xp.to_host(extras["log_probs"]), expected.detach(), atol=1e-4)
    new_ranks = {
        name: grad[-8:] if "lora_A" in name else grad[:, -8:]
        for name, grad in torch_grads(reference).items()
        if name in params
    }
    assert relative_error({name: xp.to_host(x) for name, x in grads.items()}, new_ranks) < 1e-4


@needs("peft")
@pytest.mark.parametrize("saved_as", ["bfloat16", "float16"])
def test_weights_saved_in_16_bits_give_float32s_gradient(tiny, tmp_path, saved_as):
    """On a CPU, torch keeps them in 16 bits."""
    folder = tiny("qwen2", saved_as)
    model, params = load(folder, xp := load_backend("torch", "cpu"))
    model.tuning.save(params := nudged(xp, params), tmp_path)
    grads, _ = model.gradient(params, PROMPT, [(COMPLETIONS, lambda x: (xp.sum(x), {}))], 1.0)
    reference = with_transformers(folder, tmp_path / "adapters")
    torch_log_probs(reference).sum().backward()
    ours = {name: xp.to_host(grad) for name, grad in grads.items()}
    assert relative_error(ours, torch_grads(reference)) < 1e-5


@every_family
@pytest.mark.parametrize("rank", [0, 4])
def test_bfloat16_computes_nearly_the_same_and_trains_in_float32(tiny, xp, family, rank):
    results = {}
    for dtype in ("float32", "bfloat16"):
        model, params = load(tiny(family), xp, dtype, lora_rank=rank)
        batch = COMPLETIONS, lambda log_probs: (xp.sum(log_probs), {"log_probs": log_probs})
        grads, [extras] = model.gradient(params, PROMPT, [batch], 1.0)
        assert {xp.dtype(x) for x in [*params.values(), *grads.values(), *extras.values()]} == {
            "float32"
        }
        assert isinstance(model.predictor.decoder, SharedPromptDecoder) == (
            family in SHARED_PROMPT_FAMILIES
        )
        results[dtype] = {name: xp.to_host(grad) for name, grad in grads.items()}
    assert 1e-4 < relative_error(results["bfloat16"], results["float32"]) < 0.1


def test_a_prompt_passes_through_the_model_once_and_padding_never(tiny):
    xp = load_backend("torch", "cpu")
    model, params = load(tiny("llama"), xp)
    seen = {"model.layers.0.mlp": [], "lm_head": []}
    for path, rows in seen.items():
        layer = model.predictor.network.module(path)
        layer.register_forward_hook(lambda _, args, out, rows=rows: rows.append(len(args[0])))

    [group] = model.at(params).sample(
        [PROMPT], [[Stream(g) for g in range(8)]], Sampling(9, MORE_ENDS)
    )
    model.gradient(params, PROMPT, [(group, lambda x: (xp.sum(x), {}))], 1.0)
    tokens = sum(map(len, group))
    assert tokens < 8 * 9
    assert sum(seen["model.layers.0.mlp"]) == 2 * (len(PROMPT) - 1 + tokens)
    assert sum(seen["lm_head"]) == 2 * tokens


def test_a_variant_that_the_fast_path_gets_wrong_takes_the_general_one(tmp_path):
    folder = tiny_models.build("gpt2", tmp_path, scale_attn_weights=False)
    model, params = load(folder, load_backend("torch", "cpu"))
    expected = torch_log_probs(with_transformers(folder)).detach()
    np.testing.assert_allclose(our_log_probs(model, params), expected, atol=1e-4)


def test_a_sliding_window_holds_beyond_the_probe(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 0}
    folder, prompt = tiny_models.build("qwen2", tmp_path, **window), list(range(40, 120))
    model, params = load(folder, load_backend("torch", "cpu"))
    expected = torch_log_probs(with_transformers(folder), prompt).detach()
    np.testing.assert_allclose(our_log_probs(model, params, prompt), expected, atol=1e-4)


@needs_mlx
def test_a_mixed_fleet_refuses_a_model_that_its_frameworks_disagree_on(tiny, tmp_path):
    def check(*folders):
        def work(group):
            model, params = load(
                folders[group.rank], load_backend(["mlx", "torch"][group.rank], "cpu")
            )
            model.at(params).check_fleet(group, 100)

        return on_ranks(2, work, raises=True)

    assert check(tiny("gemma2"), tiny("gemma2")) == [None, None]
    unscaled = tiny_models.build("gpt2", tmp_path, scale_attn_weights=False)
    for error in check(tiny("gpt2"), unscaled):
        assert isinstance(error, InputError)
        assert "other logits on rank 1" in str(error)
