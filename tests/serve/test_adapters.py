"""Several adapters on one base, and a run that is followed, against PEFT."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import jsonschema
import numpy as np
import openai
import pytest
import torch
from filelock import FileLock

from mlxcluster.errors import InputError
from mlxcluster.inference.batch import Batch, Piece
from mlxcluster.inference.runner import Runner
from mlxcluster.lm import Predictor, find_model
from mlxcluster.lm.adapters import pair_shapes
from mlxcluster.serve.adapters import AdapterStack
from mlxcluster.serve.model import describe
from mlxcluster.serve.names import model_named
from mlxcluster.serve.settings import ServeSettings
from mlxcluster.training.checkpoints import MOMENTS_FILE, Manifest, write_checkpoint
from mlxcluster.training.lease import LOCK
from tests.support import ROOT, fleets, needs
from tests.support.jobs import until
from tests.support.language_models import PROMPT, with_transformers
from tests.support.serving import ENDLESS, check_replies, events_of, greedy_reply, serving


def save_step(base, run, step, keep=1, system_prompt="", **lora):
    """Gives PEFT's model with that checkpoint's adapter."""
    import peft

    torch.manual_seed(step)
    lora = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **lora}
    model = peft.get_peft_model(with_transformers(base), peft.LoraConfig(**lora))

    def fill(folder):
        model.save_pretrained(folder / "adapters")
        (folder / MOMENTS_FILE).touch()

    run.mkdir(exist_ok=True)
    settings = {"system_prompt": system_prompt, "data_rules": 2}
    write_checkpoint(run, Manifest(step, 0, step, settings, {}), fill, keep)
    return model.eval()


def cases_of(reference):
    return [(prompt, greedy_reply(reference, prompt, 6)) for prompt in (PROMPT, PROMPT[2:] * 3)]


def checkpoint_of(client):
    return client.complete(PROMPT, model="", max_tokens=1).system_fingerprint


@needs("peft")
@pytest.mark.parametrize("fleet", fleets("mlx,torch-as-gpu", "torch,mlx-as-gpu"))
def test_adapters_of_other_ranks_and_layers_share_batches_but_no_cache(tiny, fleet, tmp_path):
    base, runs = tiny("llama"), [tmp_path / name for name in ("first", "wide", "few")]
    references = {
        str(runs[0]): save_step(base, runs[0], 1),
        "wide": save_step(base, runs[1], 2, r=7, lora_alpha=3, system_prompt="Be wide."),
        str(runs[2]): save_step(base, runs[2], 3, r=2, target_modules=["v_proj"]),
        "base": with_transformers(base),
    }
    cases = {name: cases_of(reference) for name, reference in references.items()}
    assert len({str(case) for case in cases.values()}) == 4
    with serving(runs[0], fleet, adapter=(f"wide={runs[1]}", str(runs[2]))) as client:
        assert [model.id for model in client.openai.models.list()] == list(cases)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda x: check_replies(client, base, cases[x], True, model=x), cases))
        plain, wide = (client.chat("Hi", model=x).usage.prompt_tokens for x in ("base", "wide"))
        assert wide > plain + len("Be wide.")
        with pytest.raises(openai.NotFoundError, match="wide"):
            client.chat("Hi", model="wdie")


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2"])
def test_joined_adapters_give_what_each_does_alone_in_experts_and_hybrids(xp, tiny, family):
    predictor = Predictor(find_model(str(tiny(family))), xp, "float32")
    stack, draw = AdapterStack(predictor), np.random.default_rng(0)

    def adapter(rank):
        return {
            path: tuple(draw.normal(0, 0.2, x).astype("float32") for x in pair_shapes(layer, rank))
            for path, layer in predictor.stage.model.lora.layers.items()
        }

    def logits(adapters, used):
        stack.hold(adapters)
        runner = Runner(predictor.decoder())
        runner.adapters = list(adapters)
        pieces = [Piece(row, 0, len(PROMPT), True, id_) for row, id_ in enumerate(used)]
        hidden = runner.predicting(runner.run(Batch(PROMPT * len(used), pieces)), pieces)
        return runner.xp.to_host(runner.logits(hidden))

    adapters = {5: adapter(2), 9: adapter(3)}
    base = logits({}, [0])
    alone = [logits({id_: pairs}, [id_]) for id_, pairs in adapters.items()]
    assert abs(alone[0] - base).max() > 0.1
    together = logits(adapters, [9, 0, 5])
    np.testing.assert_allclose(together, np.concatenate([alone[1], base, alone[0]]), atol=1e-3)


@needs("peft")
@pytest.mark.parametrize("parallel", ["mp", "dp"])
def test_a_run_is_followed_and_no_reply_mixes_two_checkpoints(tiny, tmp_path, parallel):
    base, run, elsewhere = tiny("llama"), tmp_path / "run", tmp_path / "elsewhere"
    first = save_step(base, run, 1)
    second, third = (save_step(base, elsewhere, step, keep=0, r=step) for step in (2, 3))
    _, expected = greedy_reply(first, PROMPT, 60)
    long = {"prompt": PROMPT, "max_tokens": 60, "temperature": 0, "logit_bias": ENDLESS}
    with serving(run, "torch,torch", parallel=parallel, follow=True) as client:
        check_replies(client, base, cases_of(first), True)
        client.pause_s = 0.2
        with client.open("/v1/completions", long | {"logprobs": 0, "stream": True}) as response:
            chunks = [next(events := events_of(response))]
            shutil.copytree(elsewhere / "step-000002", run / "step-000002")
            shutil.rmtree(run / "step-000001")
            until(lambda: client.get("/v1/models")["data"][0]["checkpoint"] == "step-000002")
            assert client.get("/health")["running"] == 1
            client.pause_s = 0
            check_replies(client, base, cases_of(second), True)
            chunks += events
        assert {chunk["system_fingerprint"] for chunk in chunks} == {"step-000001"}
        found = [chunk["choices"][0]["logprobs"]["token_logprobs"][0] for chunk in chunks]
        assert found == pytest.approx(expected, abs=2e-4)

        # A copy that is under way, with a later step that is damaged for good.
        weights = "adapters/adapter_model.safetensors"
        shutil.copytree(elsewhere / "step-000003", half := tmp_path / "half")
        (half / weights).write_bytes((half / weights).read_bytes()[:-4] + bytes(4))
        shutil.copytree(half, run / "step-000004")
        half.rename(run / "step-000003")
        shutil.rmtree(run / "step-000002")
        with pytest.raises(AssertionError):
            until(lambda: checkpoint_of(client) != "step-000002", 1.2)
        shutil.copy(elsewhere / "step-000003" / weights, run / "step-000003" / weights)
        until(lambda: checkpoint_of(client) == "step-000003")
        check_replies(client, base, cases_of(third), True)
        check_replies(client, base, cases_of(with_transformers(base)), True, model="base")

        schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
        wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
        reply = client.complete("Hi", n=2, max_tokens=300, extra_body={"response_format": wanted})
        for choice in reply.choices:  # With dp, one on each replica.
            jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"model": "model", "follow": True}, "needs a run folder"),
        ({"model": "lora", "adapter": ("full",)}, "is a whole model"),
        ({"model": "lora", "adapter": ("mla",)}, "is for .*mla-model"),
        ({"model": "lora", "adapter": ("base=sft",)}, "Two models are named base"),
    ],
)
def test_what_cannot_be_served_together_is_refused(options, problem, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    options |= {"model": options["model"].replace("lora", "lora/step-000001")}
    options |= {"adapter": tuple(f"{x}/step-000001" for x in options.get("adapter", ()))}
    with pytest.raises(InputError, match=problem):
        describe(ServeSettings(**options))


@needs("peft")
def test_following_waits_for_the_first_checkpoint_while_the_run_lives(tiny, tmp_path):
    settings, base = ServeSettings(model=str(tmp_path), follow=True), tiny("llama")
    (tmp_path / LOCK).touch()
    with pytest.raises(InputError, match="ended without a checkpoint"):
        describe(settings)
    with ThreadPoolExecutor(1) as pool, FileLock(tmp_path / LOCK):
        served = pool.submit(describe, settings)
        assert not wait([served], 0.2).done
        save_step(base, tmp_path, 5)
        assert served.result(10).default.checkpoint == "step-000005"


def test_a_near_miss_of_a_name_does_not_get_the_other_model():
    def found(name, names=("runs/tldr", "base")):
        return model_named(name, list(names), "Qwen/Qwen3-8B")

    for name in ("Base", " base", "BASE", "bsae", "base-model", "qwen3-8b", "Qwen/Qwen3_8b/"):
        assert found(name) is None
    assert found("base") == found("Qwen/Qwen3-8B") == "base"
    assert {found(name) for name in ("", "gpt-4o", "runs/tldr/", "database")} == {"runs/tldr"}
    assert found("Base", ["Qwen/Qwen3-8B"]) == "Qwen/Qwen3-8B"
    assert found("base", ["Qwen/Qwen3-8B", "sql"]) == "Qwen/Qwen3-8B"
    assert found("SQL", ["Qwen/Qwen3-8B", "sql"]) is None
