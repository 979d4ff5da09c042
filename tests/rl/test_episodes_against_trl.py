"""Given the model's turns, TRL comes to the same tokens, masks, rewards, loss and gradient."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from mlxcluster.lm import ChatEncoder, ChatSettings, find_model
from mlxcluster.lm.replies import Assistant, Prompt
from mlxcluster.training.sampler import Draw
from tests.grpo.parts import workload_of
from tests.grpo.test_against_trl import give_weights, no_telemetry, unpadded  # noqa: F401
from tests.rl import counter
from tests.support.language_models import nudged, relative_error, torch_grads
from tests.support.runs import write_rows
from tests.support.scripted import FAMILIES, TEMPLATES, save_tokenizer

trl = pytest.importorskip("trl")

GROUP, MAX_TOKENS, ITERATIONS = 6, 230, 2
ROWS = [{"prompt": [{"role": "user", "content": "Count."}], "goal": goal} for goal in (9, 14)]


def test_an_episode_with_calls(agent, xp, tmp_path, monkeypatch):
    from datasets import Dataset
    from peft import LoraConfig

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    folder, file = agent("llama", "qwen3"), counter.__file__
    write_rows(tmp_path / "train.jsonl", ROWS)
    shared = {"temperature": 0.8, "max_tool_calling_iterations": ITERATIONS}
    workload, initial = workload_of(
        folder,
        xp,
        data=str(tmp_path),
        tools=(file,),
        environment=(f"{file}:Counter",),
        reward=(f"{file}:effort",),
        group_size=GROUP,
        max_tokens=MAX_TOKENS,
        max_prompt_tokens=None,
        kl_beta=0.3,
        **shared,
    )
    params = nudged(xp, initial, 0.05)
    batch, records = workload.collect(params, 1, [Draw(0, 0), Draw(1, 1)])
    grads, scalars, weight, *_ = workload.gradient_sums(params, batch)
    data = [datum for group in batch for datum in group.data()]
    lines = [line for group in records for line in group]
    assert {line["ended"] for line in lines} == {"done", "iterations", "length"}
    assert 0 < sum(x["tool_failures"] for x in lines) < sum(x["tool_calls"] for x in lines)

    def our_turn(datum, start):
        end = start + len(list(itertools.takewhile(bool, datum.loss_mask[start:])))
        return datum.tokens[start:end]

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            alike = [[d for d in data if d.tokens[: len(ids)] == ids] for ids in prompt_ids]
            assert all(alike), "TRL has built other tokens"
            is_first = len(prompt_ids[0]) == data[0].start
            own = data if is_first else [x[0] for x in alike]
            turns = [our_turn(d, len(ids)) for d, ids in zip(own, prompt_ids, strict=True)]
            return turns, None, None

    config = trl.GRPOConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=2 * GROUP,
        num_generations=GROUP,
        max_completion_length=MAX_TOKENS,
        beta=0.3,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        **shared,
    )
    trainer = Replaying(
        str(folder),
        counter.effort,
        config,
        Dataset.from_list(ROWS),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        tools=[counter.add],
        environment_factory=counter.Counter,
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    give_weights(trainer, xp, params)
    starts = [int(line["prompt"][0]["content"].split()[2][0]) for line in lines]
    assert len(set(starts[:GROUP])) > 1, "a group's prompts should differ"
    draws = iter(starts)
    monkeypatch.setattr(counter, "random", SimpleNamespace(randrange=lambda _: next(draws)))
    theirs = trainer._generate_and_score_completions([x for x in ROWS for _ in range(GROUP)])
    expected = trainer.compute_loss(trainer.model, theirs)
    expected.backward()

    prompts, completions = unpadded(theirs, "prompt"), unpadded(theirs, "completion")
    for i, datum in enumerate(data):
        assert datum.tokens == prompts[i] + completions[i]
        mask = theirs["tool_mask"][i, : len(completions[i])].bool().tolist()
        assert datum.loss_mask == [False] * len(prompts[i]) + mask
    np.testing.assert_allclose([x["advantage"] for x in lines], theirs["advantages"], atol=1e-4)
    assert scalars["loss"] / weight == pytest.approx(expected.item(), rel=1e-4)
    ours = {name: xp.to_host(grad) / weight for name, grad in grads.items()}
    assert relative_error(ours, torch_grads(trainer.model)) < 1e-4


@pytest.mark.parametrize("name", [*FAMILIES, "glm4moe", "qwen2_5", "lfm2_2_5_v2"])
def test_the_tokens_of_results_under_real_templates(name, tmp_path):
    from transformers import AutoTokenizer

    save_tokenizer(tmp_path, TEMPLATES[name].read_text("utf-8"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").touch()
    chats = ChatEncoder(find_model(str(tmp_path)), ChatSettings())
    results = [{"role": "tool", "name": "add", "content": text} for text in ("12", "a\nb")]
    ours = Assistant(chats).next_prompt(Prompt([], {}, "turn", False), results)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    is_kept = trl.chat_template_utils.is_chat_template_prefix_preserving(tokenizer)
    trainer = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        _is_vlm=False,
        chat_template=None if is_kept else trl.get_training_chat_template(tokenizer),
        chat_template_kwargs={},
        eos_token_ids=chats.tokenizer.end_tokens,
    )
    theirs = trl.GRPOTrainer._get_tool_suffix_ids(trainer, results)
    assert tokenizer.decode(ours.tokens) == tokenizer.decode(theirs)
    assert ours.tokens == theirs
