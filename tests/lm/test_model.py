"""Sampling and gradients under LoRA, in 16 bits and on the CPU decoder, against transformers."""

import itertools
import json

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.backends.cpu.decoder import CpuDecoder
from mlxcluster.errors import InputError
from mlxcluster.inference import states
from mlxcluster.inference.batch import Batch, Piece
from mlxcluster.inference.decoder import Caching
from mlxcluster.inference.runner import Runner
from mlxcluster.lm import Sampling
from mlxcluster.lm.datum import Datum, cross_entropy
from tests.support import BACKENDS, needs, needs_kernels, needs_mlx, tiny_models
from tests.support.language_models import (
    COMPLETIONS,
    PROMPT,
    as_data,
    load,
    nudged,
    our_grads,
    our_log_probs,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)
from tests.support.ranks import on_ranks
from tests.support.tiny_models import MORE_ENDS

# With our attention, with a recurrent state beside it, and with the library's cache.
every_caching = pytest.mark.parametrize("family", ["qwen3", "gpt2", "lfm2", "gemma2"])


def assert_samples_as_transformers(model, params, reference, prompt=PROMPT, tokens=5):
    sampling = Sampling(tokens, (), scored=True)
    [rows] = model.at(params).generate([prompt], [[Stream(0), Stream(1)]], sampling)
    expected = torch_log_probs(reference, prompt, [row.tokens for row in rows]).detach()
    np.testing.assert_allclose([x for row in rows for x in row.log_probs], expected, atol=1e-4)


@pytest.mark.sampled
@needs("peft")
@every_caching
def test_loras_gradient_at_any_micro_batch(tiny, xp, tmp_path, family):
    model, first = load(tiny(family), xp, lora_rank=4)
    model.tuning.save(params := nudged(xp, first), tmp_path)
    reference = with_transformers(tiny(family), tmp_path / "adapters")
    assert_samples_as_transformers(model, params, reference)
    (torch_log_probs(reference) ** 2).sum().backward()
    unshared = [datum._replace(shared_prefix=0) for datum in as_data()]
    for data in (as_data(), unshared):
        for size, model.recomputes in [(None, False), (1, False), (3, True)]:
            ours = our_grads(model, params, data, lambda x: (x * x).sum(), micro_batch=size)
            assert relative_error(ours, torch_grads(reference)) < 1e-4


@pytest.mark.sampled(xp=["mlx-as-gpu"])
@pytest.mark.parametrize("caching", list(Caching))
def test_every_way_of_caching_gives_the_same_past_a_window(tiny, xp, caching):
    """The last is for a model whose cache fails the probe. Rows are longer than one tile."""
    model, params = load(folder := tiny("mistral_v1"), xp, lora_rank=0)
    model.predictor.stage.caching, reference = caching, with_transformers(folder)
    assert_samples_as_transformers(model, params, reference, PROMPT * 2, tokens=12)
    completions = [list(range(30, 230)) * 3, [7, 8]]
    torch_log_probs(reference, PROMPT, completions).sum().backward()
    for size, model.recomputes in [(2, False), (1, True)]:
        ours = our_grads(model, params, as_data(PROMPT, completions), micro_batch=size)
        assert relative_error(ours, torch_grads(reference)) < 1e-3


def test_a_rotary_embedding_changes_with_each_rows_own_length_and_for_cached_keys(tmp_path, xp):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    tiny_models.build("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=10)
    model, params = load(tmp_path, xp)
    reference = with_transformers(tmp_path)
    [[row]] = model.at(params).generate([PROMPT], [[Stream()]], Sampling(8, (), scored=True))
    for i, (token, found) in enumerate(zip(row.tokens, row.log_probs, strict=True)):
        logits = reference(torch.tensor([PROMPT + row.tokens[:i]])).logits[0, -1]
        assert found == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-4)
    completions = [row.tokens, row.tokens[:2]]
    expected = torch_log_probs(reference, PROMPT, completions).detach()
    for shared in (0, len(PROMPT)):
        data = [datum._replace(shared_prefix=shared) for datum in as_data(PROMPT, completions)]
        found = model.forward_backward(params, data, cross_entropy).log_probs
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)


@pytest.mark.sampled
@needs_kernels
@needs("peft")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3"])
def test_the_kernels_decode_long_rows_with_the_newest_adapter(tiny, tmp_path, backend, family):
    """Past the first sizes of the KV cache and of the table of rotations."""
    model, first = load(folder := tiny(family, "bfloat16"), xp := load_backend(backend, "cpu"))
    assert_samples_as_transformers(model, first, with_transformers(folder))
    assert model.predictor.decoder().kernels
    model.tuning.save(params := nudged(xp, first), tmp_path)
    reference = with_transformers(folder, tmp_path / "adapters")
    assert_samples_as_transformers(model, params, reference, PROMPT[:3], tokens=70)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_would_be_rounded_or_that_train_are_not_copied(tiny, backend):
    for saved_as, rank in [("float32", 4), ("float16", 4), ("bfloat16", 0)]:
        folder = tiny("llama", saved_as)
        model, params = load(folder, load_backend(backend, "cpu"), lora_rank=rank)
        assert_samples_as_transformers(model, params, with_transformers(folder))
        assert not getattr(model.predictor.decoder(), "kernels", None)


def test_an_mlp_that_is_not_swiglu_is_left_to_torch(tmp_path):
    folder = tiny_models.build("llama", tmp_path, "bfloat16", hidden_act="gelu")
    model, params = load(folder, load_backend("torch", "cpu"))
    assert not isinstance(model.predictor.decoder(), CpuDecoder)
    assert_samples_as_transformers(model, params, with_transformers(folder))


@pytest.mark.sampled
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

    def loss(log_probs, _):
        return {"loss": xp.sum(log_probs * log_probs)}

    grads, sums, log_probs = model.forward_backward(params, as_data(PROMPT, completions), loss, 0.7)
    reference = with_transformers(tiny("llama"), tmp_path / "1/adapters")
    expected = torch_log_probs(reference, PROMPT, completions, 0.7)
    (expected**2).sum().backward()
    np.testing.assert_allclose(np.concatenate(log_probs), expected.detach(), atol=1e-4)
    assert sums == {"loss": pytest.approx((expected**2).sum().item(), rel=1e-5)}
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
    reference = with_transformers(folder, tmp_path / "adapters")
    torch_log_probs(reference).sum().backward()
    assert relative_error(our_grads(model, params), torch_grads(reference)) < 1e-5


@pytest.mark.sampled(xp=["mlx-as-gpu"])
@every_caching
@pytest.mark.parametrize("rank", [0, 4])
def test_bfloat16_computes_nearly_the_same_and_trains_in_float32(tiny, xp, family, rank):
    results, cachings = {}, set()
    for dtype in ("float32", "bfloat16"):
        model, params = load(tiny(family), xp, dtype, lora_rank=rank)
        results[dtype] = our_grads(model, params)
        cachings.add(model.predictor.stage.caching)
        assert {xp.dtype(x) for x in params.values()} == {"float32"}
        assert {x.dtype.name for x in results[dtype].values()} == {"float32"}
    assert len(cachings) == 1
    assert 1e-4 < relative_error(results["bfloat16"], results["float32"]) < 0.1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next", "gemma2"])
def test_a_prompt_passes_through_the_model_once(tiny, family):
    """Padding passes only through a model that has its own cache, and never through the head."""
    model, params = load(tiny(family), load_backend("torch", "cpu"))
    stage, seen = model.predictor.stage, {"mlp": 0, "head": 0}
    for name, layer in [("mlp", stage.model.layers[0].mlp), ("head", stage.model.library.lm_head)]:

        def count(_, inputs, output, name=name):
            seen[name] += inputs[0].shape[:-1].numel()

        layer.register_forward_hook(count)

    streams = [[Stream(g) for g in range(8)]]
    [group] = model.at(params).sample([PROMPT], streams, Sampling(9, MORE_ENDS))
    tokens = sum(map(len, group))
    assert tokens < 8 * 9
    assert seen == {"mlp": len(PROMPT) - 1 + tokens, "head": tokens}
    our_grads(model, params, as_data(PROMPT, group))
    padded = tokens if stage.caching is Caching.PACKED else 8 * max(map(len, group))
    assert seen == {"mlp": 2 * (len(PROMPT) - 1) + tokens + padded, "head": 2 * tokens}


def test_only_trained_tokens_count_and_the_data_keep_their_order(tiny, xp):
    model, params = load(folder := tiny("llama"), xp)
    tokens, mask = [*PROMPT, *COMPLETIONS[2]], [i in (2, 3, 9, 12) for i in range(13)]
    data = [*as_data(PROMPT, COMPLETIONS[:2]), Datum(tokens, mask), *as_data(PROMPT[1:], [[5]])]
    reference = with_transformers(folder)
    expected = [torch_log_probs(reference, d.tokens[:1], [d.tokens[1:]]) for d in data]
    for found, theirs, datum in zip(model.at(params).log_probs(data), expected, data, strict=True):
        np.testing.assert_allclose(found, theirs.detach()[datum.loss_mask[1:]], atol=1e-4)


def test_data_with_no_trained_token_add_nothing(tiny, xp):
    model, params = load(tiny("llama"), xp)
    empty = [Datum.completing(PROMPT, []), Datum(PROMPT, [False] * 7), Datum([5], [False])]
    data = [empty[0], *as_data(), *empty[1:]]
    lengths = [len(x) for x in model.at(params).log_probs(data, micro_batch=1)]
    assert lengths == [0, *map(len, COMPLETIONS), 0, 0]
    assert relative_error(our_grads(model, params, data), our_grads(model, params)) < 1e-6
    assert not any(grad.any() for grad in our_grads(model, params, empty).values())


def test_a_model_with_few_tokens_is_probed_within_them(tmp_path, xp):
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    tiny_models.build("llama", tmp_path, vocab_size=12, **special)
    model, params = load(tmp_path, xp)
    assert model.predictor.stage.caching is Caching.PACKED
    assert_samples_as_transformers(model, params, with_transformers(tmp_path), [3, 11, 5])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cache_that_only_one_token_continues_is_used_for_that_alone(tmp_path, dtype):
    """The state's part is small here, and within the tolerance of bfloat16."""
    from transformers import MambaConfig, MambaForCausalLM

    torch.manual_seed(0)
    config = MambaConfig(vocab_size=300, hidden_size=32, num_hidden_layers=2)
    MambaForCausalLM(config).save_pretrained(tiny_models.build("llama", tmp_path))
    model, params = load(tmp_path, load_backend("torch", "cpu"), dtype)
    runner, reference = Runner(model.at(params).decoder()), with_transformers(tmp_path)
    assert runner.decoder.caching is not Caching.NONE

    def states_after(*ends):
        for start, end in itertools.pairwise([0, *ends]):
            runner.run(Batch(PROMPT[start:end], [Piece(len(ends), start, end - start, True)]))
        return [x.float() for x in states.arrays_in(runner._states.take([len(ends)]))]

    for in_parts, at_once in zip(states_after(4, 7), states_after(7), strict=True):
        assert (in_parts - at_once).norm() < 0.05 * at_once.norm()
    if dtype == "float32":
        assert_samples_as_transformers(model, params, reference)


def test_attention_is_scaled_as_the_library_scales_it(tmp_path):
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


@needs_mlx
def test_blocks_that_are_called_by_keyword_can_be_cut_apart(tmp_path):
    from scripts.tiny_config import save_tiny

    model, _ = load(save_tiny("gptj", tmp_path), load_backend("mlx", "cpu"))
    assert len(model.predictor.stage.units) == 4


@needs_mlx
def test_a_model_that_mlx_lm_builds_but_cannot_run_is_refused(tmp_path):
    tiny_models.build("lfm2", tmp_path, layer_types=["full_attention"] * 3)  # No convolution.
    with pytest.raises(InputError, match="does not load on mlx: list index"):
        load(tmp_path, load_backend("mlx", "cpu"))


@needs_mlx
def test_a_tied_head_that_mlx_lm_would_not_scale_is_refused(tmp_path):
    from scripts.tiny_config import save_tiny

    file = save_tiny("minicpm3", tmp_path) / "config.json"
    config = json.loads(file.read_text())
    factors = dict.fromkeys(("short_factor", "long_factor"), [1.0] * 4)
    config["rope_parameters"] |= {"rope_type": "longrope", **factors}  # As its hub repo has.
    file.write_text(json.dumps(config))
    with pytest.raises(InputError, match="does not follow dim_model_base"):
        load(tmp_path, load_backend("mlx", "cpu"))
