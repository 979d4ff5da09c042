"""Segmented language models against transformers, PEFT and mlx-lm."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSettings, find_model
from mlxcluster.lm.datum import Datum, cross_entropy
from mlxcluster.lm.weight_mapping import canonical
from mlxcluster.models import byte_tokens
from mlxcluster.models.decoder import NO_TARGET, TokenBatch
from mlxcluster.models.language import BUILT_IN, built_in, stored_mixtral
from mlxcluster.models.pretrained import Pretrained
from tests.support import BACKENDS, needs, needs_mlx
from tests.support.language_models import torch_grads, with_transformers
from tests.support.segments import distance, held_out_means, loss_and_gradients, start

TOKENS = np.random.RandomState(0).randint(0, 256, (3, 25)).astype("int32")
WHOLE = TokenBatch(TOKENS[:, :-1], TOKENS[:, 1:])
# A prompt in front, and padding behind.
MASKED = WHOLE._replace(
    targets_bt=np.where(abs(np.arange(24) - 12) < [[4], [8], [12]], TOKENS[:, 1:], NO_TARGET)
)
MASKED_DATA = [
    Datum(tokens[:end].tolist(), [False, *(targets[: end - 1] != NO_TARGET)])
    for tokens, targets, end in zip(TOKENS, MASKED.targets_bt, [17, 21, 25], strict=True)
]


def their_loss(oracle, batch):
    logits = oracle(torch.tensor(batch.tokens_bt).long()).logits.flatten(0, 1)
    targets = torch.tensor(batch.targets_bt).long().flatten()
    return torch.nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET)


def shaken(model):
    """Weights large enough that a wrong position, bias or norm shows."""
    random = np.random.RandomState(1)
    return {
        name: x + random.normal(0, 0.1, x.shape).astype("float32") * (name in trained)
        for trained in [model.names("trainable")]
        for name, x in start(model).items()
    }


def pretrained(folder, xp, lora_rank=0, **lora):
    settings = ModelSettings(lora_rank=lora_rank, **lora)
    return Pretrained(
        find_model(str(folder)), settings, cross_entropy, xp, "float32", tokens=24, seed=0
    )


def assert_matches_transformers(folder, xp):
    model = pretrained(folder, xp).model
    oracle = with_transformers(folder)
    (expected := their_loss(oracle, MASKED)).backward()
    means, grads, _ = loss_and_gradients(model, xp, start(model), MASKED_DATA)
    assert means["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert (
        distance(grads, {canonical("", name): x for name, x in torch_grads(oracle).items()}) < 1e-4
    )


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "lfm2", "gemma4"])
def test_loss_and_gradients_match_transformers(tiny, family, xp):
    assert_matches_transformers(tiny(family), xp)


@pytest.fixture(scope="module", params=BUILT_IN)
def saved(request, tmp_path_factory):
    language, folder = built_in(request.param, 24, seed=0), tmp_path_factory.mktemp("saved")
    weights = shaken(language.model)
    language.save(weights.__getitem__, folder)
    return language, weights, folder


def test_a_built_in_model_loads_in_transformers(saved, xp):
    language, weights, folder = saved
    oracle, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    found = held_out_means(language.model, xp, weights, WHOLE)
    assert found == {"loss": pytest.approx(their_loss(oracle, WHOLE).item(), rel=1e-5)}
    assert distance({name: language.saved(folder)(name) for name in weights}, weights) == 0
    assert distance(start(pretrained(folder, xp).model), weights) == 0


@needs_mlx
def test_a_built_in_model_loads_in_mlx_lm(saved):
    language, weights, folder = saved
    xp = load_backend("mlx", "cpu")
    import mlx_lm
    from mlx import nn

    oracle, tokenizer = mlx_lm.load(str(folder))
    losses = nn.losses.cross_entropy(*(oracle(xp.asarray(WHOLE[0])), xp.asarray(WHOLE[1])))
    found = held_out_means(language.model, xp, weights, WHOLE)["loss"]
    assert found == pytest.approx(losses.mean().item(), rel=1e-5)
    assert tokenizer.eos_token_id == byte_tokens.END


def test_the_saved_tokenizer_gives_the_tokens_that_training_saw(saved):
    text = "Ünïcode, 日本語 and\t\x01 spaces  \n\xad"
    tokenizer = AutoTokenizer.from_pretrained(saved[2])
    assert tokenizer.encode(text) == byte_tokens.encode(text).tolist()
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_gradients_and_the_balancing_loss_match_transformers(tmp_path, backend):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    language = built_in("moe-tiny", 24, seed=0)
    language.save((weights := shaken(language.model)).__getitem__, tmp_path)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path)
    routed = oracle(torch.tensor(WHOLE.tokens_bt).long(), output_router_logits=True).router_logits
    # Theirs is taken over all that it is given, and is 2 at an even load, with 2 experts a token.
    each = [load_balancing_loss_func((x,), 8, 2) / 2 for xs in routed for x in xs.split(24)]
    imbalance = sum(each) / len(each)
    (loss := their_loss(oracle, WHOLE) + 0.01 * imbalance).backward()

    means, grads, _ = loss_and_gradients(
        language.model, load_backend(backend, "cpu"), weights, WHOLE
    )
    assert means == pytest.approx({"loss": loss.item(), "imbalance": imbalance.item()}, rel=1e-5)
    mixture, path = oracle.model.layers[0].mlp, "model.layers.0.block_sparse_moe"
    expected = {
        "model.embed_tokens.weight": oracle.model.embed_tokens.weight.grad,
        f"{path}.gate.weight": mixture.gate.weight.grad,
        f"{path}.experts.5.w2.weight": mixture.experts.down_proj.grad[5],
    }
    for name, gradient in expected.items():
        assert distance({name: grads[name]}, {name: gradient.numpy()}) < 1e-4


@needs("peft")
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_lora_on_top_of_an_adapter_loads_in_peft(tiny, family, tmp_path):
    from peft import PeftModel

    xp, folder = load_backend("torch", "cpu"), tiny(family)
    for stage in ("first", "second"):
        language = pretrained(folder, xp, lora_rank=2, lora_alpha=6.0)
        (folder := tmp_path / stage).mkdir()
        language.save((weights := shaken(language.model)).__getitem__, folder)
    trained = {name: weights[name] for name in language.model.names("trainable")}
    assert all(".lora_" in name for name in trained)
    assert distance({name: language.saved(folder)(name) for name in trained}, trained) == 0
    base = AutoModelForCausalLM.from_pretrained(tiny(family))
    expected = their_loss(PeftModel.from_pretrained(base, folder / "adapters").eval(), MASKED)
    found = held_out_means(language.model, xp, weights, MASKED_DATA)["loss"]
    assert found == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_bfloat16_stays_near_float32(name, backend):
    model, xp = built_in(name, 24, seed=0).model, load_backend(backend, "cpu")
    batch = TokenBatch(*(x[:1] for x in WHOLE))
    exact, rough = (
        loss_and_gradients(model, xp, start(model), batch, dtype)
        for dtype in ("float32", "bfloat16")
    )
    assert rough[0]["loss"] == pytest.approx(exact[0]["loss"], rel=1e-2)
    assert 0 < distance(rough[1], exact[1]) < 0.1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "gemma2"}, "its model_type is gemma2"),
        ({"hidden_act": "relu"}, "its hidden_act is not silu"),
        ({"quantization": {"bits": 4}}, "it is quantized"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rotary embedding is scaled"),
        ({"sliding_window": 16}, "a window of 16 tokens"),
        ({"intermediate_size": 65}, r"experts.0.w1.weight of shape \[65, 32\]"),
        ({"num_attention_heads": None}, "lacks a size"),
    ],
)
def test_ep_refuses_a_model_that_our_mixtral_is_not(tiny, tmp_path, change, complaint):
    config = shutil.copytree(tiny("mixtral"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=complaint):
        stored_mixtral(find_model(str(config.parent)), 24)
