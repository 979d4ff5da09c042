"""Stages, a judge, the best checkpoint and the bundled task, from the command line."""

import json
import re
import threading
from pathlib import Path

import pytest

from evaluation.answers import final_number
from evaluation.judges.reward import GevalReward
from evaluation.judges.settings import JudgeSettings
from evaluation.rewards import Completion
from mlxcluster.data import Example, arithmetic
from mlxcluster.data.rows import Row
from tests.support import tiny_models
from tests.support.judge_server import JudgeServer, choice, criterion, rating
from tests.support.runs import column, lines, read, steps, validations

SCRIPTED = """
import pathlib

def scripted(completion_ids):
    if len(completion_ids) > 1:
        return [float(ids[0]) for ids in completion_ids]
    done = sum(x.read_text().count("grad_norm") for x in pathlib.Path("run").glob("metrics.*"))
    return [[1.0, 5.0, 2.0, 5.0, 3.0, 6.0, 0.0][done]]
"""


def test_stages_change_the_reward_but_not_the_validation(cli):
    result = cli.train("--reward length@-2 --reward rouge_l:3@2- --steps 2").ok()
    assert "in steps 1-2 + 3 x rouge_l from step 2" in " ".join(result.out.split())
    cli.resume("run --steps 3").ok()
    weights = {1: {"length": 1}, 2: {"length": 1, "rouge_l": 3}, 3: {"rouge_l": 3}}
    for line in lines("run/rollouts.jsonl"):
        assert line["rewards"].keys() == weights[line["step"]].keys()
        terms = [weight * line["rewards"][name] for name, weight in weights[line["step"]].items()]
        assert line["reward"] == pytest.approx(sum(terms))
    for line in validations("run"):
        expected = line["val_reward_length"] + 3 * line["val_reward_rouge_l"]
        assert line["val_reward"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward length@1-1 --reward bleu@3-", "No reward counts in step 2"),
        ("--reward length@2-", "No reward counts in step 1"),
        ("--reward length@5", "write its steps last"),
        ("--reward length@5-2", "write its steps last"),
        ("--max-memory lots", "must be a size such as"),
        ("--max-memory 0", "must be above 0"),
        ("--max-memory 1MB", "It would with --max-memory 5"),
        ("--rollout-lag 1 --parallel diloco", "needs ranks that step together"),
        ("--lora-layers 1 --lora-rank 0", "needs LoRA"),
        ("--reward geval", "needs a key"),
    ],
)
def test_bad_flags(cli, monkeypatch, flags, message):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    cli.train(flags).fails(2, message)


def test_a_judge_rewards_and_a_criterion_that_it_fails_on_is_left_out(cli):
    def digit(summary):
        return 1 + len(summary) % 5

    def reply(request):
        form = request["messages"][-1]["content"]
        summary = json.loads(re.search(r"Summary: (.*)", form)[1])
        if criterion(request) == "Clarity":
            return choice("Hm.") if digit(summary) > 1 else rating(5)
        return rating(5 if criterion(request) == "Coverage" else digit(summary))

    with JudgeServer() as server:
        server.reply = reply
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = f"--reward geval --judge-base-url {server.url} --steps 1 --prompts-per-step 1"
        result = cli.train(f"{flags} --val-examples 0").ok()
        server.shutdown()
    assert "leaves the criterion out" in result.err
    for line in lines("run/rollouts.jsonl"):
        own = (digit(line["completion"].strip()) - 1) / 4
        assert line["reward"] == pytest.approx((2 * own + 1) / 3)
    assert steps("run")[0]["grad_norm"] > 0


def test_clarity_alone_is_no_reward_since_it_does_not_see_the_post():
    with JudgeServer() as server:
        server.reply = lambda request: rating(5) if criterion(request) == "Clarity" else choice("?")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        reward = GevalReward(JudgeSettings(judge_base_url=server.url))
        reward.start(None)
        scores = reward(
            Example.of("A post.", None, Row("line 1", {})), [Completion([1], "Fine.", False)]
        )
        server.shutdown()
    assert scores == [None]


def test_a_local_judge_rewards_as_the_evaluator_scores(cli, tmp_path):
    folder = tiny_models.build("llama", tmp_path / "judge", max_position_embeddings=2048)
    judge = f"--judge-model local:{folder}"
    options = "--steps 1 --prompts-per-step 1 --group-size 2 --val-examples 0 --backend torch"
    cli.train(f"--reward geval {judge} {options}").ok()
    rollouts = lines("run/rollouts.jsonl")
    given = [{"prompt": x["prompt"], "generated": x["completion"]} for x in rollouts]
    Path("given.json").write_text(json.dumps(given))
    cli.command(f"eval summarization --summaries given.json {judge} --backend torch --out e").ok()
    composites = column(read("e/rollouts.json"), "geval_composite")
    assert column(rollouts, "reward") == pytest.approx([x / 4 for x in composites], abs=1e-5)


def test_the_best_checkpoint_outlives_pruning_and_a_resume(cli):
    def kept():
        return Path("run/best").resolve().name, sorted(x.name for x in Path("run").glob("step-*"))

    Path("own.py").write_text(SCRIPTED)
    flags = "--reward own.py:scripted --keep-best --val-steps 1 --keep-checkpoints 1"
    assert "step-000001" in cli.train(f"{flags} --steps 2").ok().out
    cli.resume("run --steps 4").ok()
    assert kept() == ("step-000001", ["step-000001", "step-000004"])
    cli.resume("run --steps 6").ok()
    assert kept() == ("step-000005", ["step-000005", "step-000006"])


def test_arithmetic_problems_are_right_and_their_sums_are_held_out():
    asked = {}
    for split, rows in arithmetic.problems().items():
        assert len({row["question"] for row in rows}) == arithmetic.SIZES[split]
        for row in rows:
            text = row["question"]
            a, b, *c = map(int, re.findall(r"\d+", text))
            kind = "*" if "ach" in text else "-" if re.search("gives|takes", text) else "+"
            answer = {"*": a * b, "-": a - b, "+": a + b - sum(c)}[kind]
            assert final_number(row["answer"]) == answer
            assert asked.setdefault((kind, frozenset((a, b)), *c), split) == split


def test_the_arithmetic_task_brings_its_data_to_training_and_evaluation(cli, tiny, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_HOME", "home")
    small = "--steps 1 --max-tokens 4 --val-examples 2 --out run"
    result = cli.command(f"train --task arithmetic --model {tiny('llama')} {small}").ok()
    assert "2000 training" in result.out
    assert "reward_correct" in steps("run")[0]
    cli.command("eval gsm8k --checkpoint-dir run --num-examples 2 --out e").ok()
    questions = column(arithmetic.problems()["test"], "question")
    asked = column(read("e/rollouts.json"), "document")
    assert len(set(asked) & set(questions)) == 2
