"""What the fleet writes, against transformers on one process."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mlxcluster.tui.progress import harmless
from tests.support import ROOT, fleets, needs, needs_mlx, tiny_models
from tests.support.language_models import with_transformers
from tests.support.serving import ENDLESS, check_replies, greedy_reply, serving

LAYERS = {
    "lfm2": {"num_hidden_layers": 5, "layer_types": ["conv", "full_attention"] * 2 + ["conv"]},
}


def prompts(*lengths):
    draw = random.Random(0)
    return [[draw.randrange(30, 256) for _ in range(length)] for length in lengths]


@pytest.mark.sampled
@needs_mlx
@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
@pytest.mark.parametrize("fleet", ["mlx,torch,mlx-as-gpu", "torch-as-gpu,mlx-as-gpu,torch-as-gpu"])
def test_three_mixed_ranks_write_what_transformers_does(family, fleet, tmp_path):
    tiny_models.build(family, tmp_path, **LAYERS.get(family, {"num_hidden_layers": 5}))
    reference = with_transformers(tmp_path)
    # One token; across a growth of the cache; two chunks. Others then share their beginnings.
    alone = prompts(1, 60, 300)
    crowd = [*alone, alone[2][:200] + alone[1], alone[1][:2], *prompts(7, 270, 33)]
    cases = [(p, greedy_reply(reference, p, 6 + i)) for i, p in enumerate(crowd)]
    with serving(tmp_path, fleet, max_batch=5, cache_tokens=1024) as client:
        nodes = client.get("/config")["nodes"]
        assert all(node["layers"] for node in nodes[1:]) and nodes[2]["layers"][1] == 4
        check_replies(client, tmp_path, cases[:3], concurrent=False)
        check_replies(client, tmp_path, cases[::-1], concurrent=True)


@pytest.mark.parametrize(
    ("fleet", "parallel"),
    [("torch,torch,torch,torch", "mp"), pytest.param("torch,mlx", "dp", marks=needs_mlx)],
)
def test_replicas_and_spare_ranks_change_nothing(tiny, fleet, parallel):
    reference = with_transformers(tiny("qwen2"))
    cases = [(p, greedy_reply(reference, p, 8)) for p in prompts(5, 90, 17, 280, 2, 40)]
    with serving(tiny("qwen2"), fleet, parallel=parallel) as client:
        check_replies(client, tiny("qwen2"), cases, concurrent=True)


def test_a_split_model_with_long_rope_refuses_a_longer_request_and_serves_on(tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
    rope = {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": 32}
    tiny_models.build("phi3", tmp_path, style="hub", **rope)
    [prompt] = prompts(20)
    cases = [(prompt, greedy_reply(with_transformers(tmp_path), prompt, 12))]
    with serving(tmp_path, "torch,torch") as client:
        with pytest.raises(openai.BadRequestError, match="32"):
            client.complete(prompt, max_tokens=20, logit_bias=ENDLESS)
        check_replies(client, tmp_path, cases, concurrent=False)


@needs("peft")
@pytest.mark.parametrize("fleet", fleets("torch,mlx,torch"))
def test_the_base_and_the_adapter_share_batches_but_no_cache(tiny, fleet, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(with_transformers(tiny("llama")), config).save_pretrained(tmp_path)
    references = {
        "base": with_transformers(tiny("llama")),
        str(tmp_path): with_transformers(tiny("llama"), tmp_path),
    }
    cases = {
        name: [(p, greedy_reply(reference, p, 10)) for p in prompts(20, 9, 70, 3)]
        for name, reference in references.items()
    }
    assert cases["base"] != cases[str(tmp_path)]
    with serving(tmp_path, fleet) as client, ThreadPoolExecutor(2) as pool:
        assert [model.id for model in client.openai.models.list()] == [str(tmp_path), "base"]
        list(
            pool.map(
                lambda name: check_replies(client, tmp_path, cases[name], True, model=name), cases
            )
        )


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_checkpoint_is_served_as_generate_runs_it(cli, kind, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    saved = f"{kind}/step-000001"
    said = cli.command(f"generate {saved} --prompt Hello --max-tokens 8 --backend torch").ok().out
    with serving(saved) as client:
        text = client.chat("Hello", max_tokens=8).choices[0].message.content
    assert text.strip() and harmless(text).strip() == said.strip()


def test_a_conversation_is_read_only_once(tiny):
    chat = [{"role": "user", "content": "A long question. " * 8}]
    with serving(tiny("llama"), "torch,torch", parallel="dp") as client:
        with client.open("/chat", {"text": "x", "logit_bias": ENDLESS, "max_tokens": 400}):
            first = client.chat(chat)  # So it goes to the second replica.
        client.wait_until_idle()
        chat += [first.choices[0].message.to_dict(), {"role": "user", "content": "And then?"}]
        second = client.chat(chat)
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
