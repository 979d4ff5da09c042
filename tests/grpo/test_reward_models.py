"""Reward models, and what a reward function may log."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import mlxcluster.trl as ported
from mlxcluster.cli.inputs import pack
from tests.support import fleets
from tests.support.runs import (
    SMALL,
    column,
    completions,
    lines,
    steps,
    train_in_threads,
    validations,
)

CHAT = [{"role": "user", "content": "Why?"}]
LOGGING = """
def logs(completion_ids, trainer_state, log_metric, log_extra):
    log_metric("first", sum(ids[0] for ids in completion_ids) / len(completion_ids))
    log_metric("loss", trainer_state.global_step)
    log_extra("first", (ids[0] for ids in completion_ids))
    return [ids[0] / 100 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "v@2/rm"
    model = AutoModelForSequenceClassification.from_pretrained(tiny("llama"), num_labels=1)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_loaded", [False, True])
def test_its_scores_are_trls(cli, tiny, classifier, monkeypatch, is_loaded):
    from datasets import Dataset

    trl = pytest.importorskip("trl")
    monkeypatch.setenv("MLXCLUSTER_HOME", str(Path("home").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    rows, reward = [{"prompt": "A post." if is_loaded else CHAT}], str(classifier)
    if is_loaded:
        reward = AutoModelForSequenceClassification.from_pretrained(classifier)
        reward.score.weight.data *= 3  # So it is not what its folder holds.
    values = {"max_steps": 1, "max_completion_length": 6, "bf16": False, "use_cpu": True}
    ours, theirs = (
        x.GRPOTrainer(
            str(tiny("llama")), reward, x.GRPOConfig(out, **values), Dataset.from_list(rows)
        )
        for x, out in ((ported, "run"), (trl, "theirs"))
    )
    rollouts = lines(ours.train() / "rollouts.jsonl")
    texts = column(rollouts, "completion")
    replies = texts if is_loaded else [[{"role": "assistant", "content": x}] for x in texts]
    expected = theirs._calculate_rewards(rows * 8, column(rollouts, "prompt"), replies, [])[:, 0]
    assert expected.std() > 0.01
    assert [x["rewards"]["rm"] for x in rollouts] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("fleet", fleets("mlx,torch"))
def test_a_fleet_scores_logs_and_learns_as_one_rank_does(cli, tiny, classifier, fleet):
    Path("own.py").write_text(LOGGING)
    flags = f"--reward {classifier.as_posix()}:0.5 --reward own.py:logs --scale-rewards batch "
    flags += "--top-k 5 --steps 2 --updates-per-batch 2 --optimizer sgd --lr 0.5 --max-tokens 5"
    flags += " --loss cispo --importance-sampling-level sequence --clip-high 1.01"
    cli.train(flags).ok()
    both = f"--model {tiny('llama').as_posix()} --data posts.jsonl {SMALL} {flags} --no-balance"
    train_in_threads(fleet.split(","), f"{both} --micro-batch 1 --out fleet")

    assert completions("fleet") == completions("run")
    for name in ("reward", "loss", "grad_norm", "first"):
        assert column(steps("fleet"), name) == pytest.approx(column(steps("run"), name), rel=1e-3)
    rollouts = lines("fleet/rollouts.jsonl")
    assert {line["rank"] for line in rollouts} == {0, 1}
    assert all(x["extra"]["first"] / 100 == x["rewards"]["logs"] for x in rollouts)
    assert [x["first"] / 100 for x in steps("run")] == pytest.approx(
        column(steps("run"), "reward_logs")
    )
    assert column(steps("run"), "logged_loss") == [0, 2]
    assert column(validations("run"), "val_logged_loss") == [4, 4]


def test_top_k_of_one_samples_one_completion(cli):
    cli.train("--top-k 1 --steps 1 --prompts-per-step 1 --val-examples 0").ok()
    assert len(completions("run")) == 4 and len(set(completions("run"))) == 1


def test_its_folder_is_sent_to_nodes_that_join(classifier):
    bundle = pack({"reward": (f"{classifier}:0.5@3-", "owner/on-the-hub", "length")})
    assert classifier / "model.safetensors" in bundle.files.values()


def test_what_cannot_be_one_is_refused(cli, tiny, classifier, monkeypatch):
    cli.train(f"--reward {tiny('llama').as_posix()}").fails(2, "not a whole sequence classifier")
    cli.train("--reward ./gone").fails(2, "./gone", "as --reward")
    shutil.copytree(classifier, "headless")
    shutil.copy(tiny("llama") / "model.safetensors", "headless")
    cli.train("--reward ./headless").fails(1, "lack score.weight", "posts.jsonl")
    monkeypatch.setattr("transformers.utils.is_torch_available", lambda: False)
    cli.train(f"--reward {classifier.as_posix()}").fails(2, "has none", "pip install torch")
