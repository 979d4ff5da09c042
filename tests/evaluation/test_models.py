"""Evaluating real (tiny) models, against transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoTokenizer

from evaluation.geval import CRITERIA, question
from mlxcluster.data import DataSettings, load_dataset
from tests.support import BACKENDS, ROOT, fleets, needs, tiny_models
from tests.support.language_models import torch_log_probs, with_transformers
from tests.support.runs import column, read, write_rows


def greedy(folder, model, system_prompt, text, max_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": system_prompt}, {"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0].tolist()
    tokens = tokens[inputs["input_ids"].shape[1] :]
    ended = tokens[-1] in model.generation_config.eos_token_id
    return tokenizer.decode(tokens[:-1] if ended else tokens, skip_special_tokens=True).strip()


@needs("peft")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoint_brings_its_own_data_and_prompt_and_equals_transformers(cli, tiny, backend):
    cli.train("--system-prompt 'Be short.' --prompt-template 'Say: {prompt}'").ok()
    flags = f"--checkpoint-dir run/latest --no-judge --backend {backend} --batch-size 3"
    cli.command(f"eval summarization {flags} --out tuned").ok()
    cli.command(f"eval summarization {flags} --out base --base-model-only").ok()

    test = load_dataset(DataSettings(data="posts.jsonl", prompt_template="Say: {prompt}")).test
    for out, adapter in (("tuned", "run/latest/adapters"), ("base", None)):
        rows, model = read(f"{out}/rollouts.json"), with_transformers(tiny("llama"), adapter)
        assert [(row["document"], row["reference"]) for row in rows] == [
            (e.prompt, e.reference) for e in test
        ]
        assert column(rows, "generated") == [
            greedy(tiny("llama"), model, "Be short.", e.prompt, 12) for e in test
        ]
    assert read("tuned/rollouts.json") != read("base/rollouts.json")


@pytest.mark.parametrize("fleet", fleets("mlx,torch,mlx"))
def test_ranks_share_generation_and_local_judging_and_equal_one_process(cli, tiny, tmp_path, fleet):
    judge = tiny_models.build("llama", tmp_path / "judge", max_position_embeddings=2048)
    flags = f"--model-name {tiny('llama')} --data posts.jsonl --split all --num-examples 5"
    flags += f" --max-tokens 8 --batch-size 2 --judge-model local:{judge}"
    cli.command(f"eval summarization {flags} --backend torch --out alone").ok()
    cli.command(f"eval summarization {flags} --local {fleet} --out fleet").ok()
    for alone, shared in zip(read("alone/rollouts.json"), read("fleet/rollouts.json"), strict=True):
        assert shared["generated"] == alone["generated"]
        assert shared["geval_scores"] == pytest.approx(alone["geval_scores"], abs=1e-4)
    assert read("fleet/summary.json")["evaluation_cost_usd"] == 0


def test_only_the_leader_asks_a_server(cli, tiny, server):
    flags = f"--model-name {tiny('llama')} --data posts.jsonl --num-examples 2 --max-tokens 8"
    cli.command(
        f"eval summarization {flags} --judge-base-url {server.url} --local torch,torch --out out"
    ).ok()
    assert read("out/summary.json")["composite"] == 3
    assert len({json.dumps(request) for request in server.requests}) == len(server.requests) <= 8


def test_the_local_judges_probabilities_are_exact(cli, tmp_path):
    judge = tiny_models.build("llama", tmp_path / "judge", max_position_embeddings=2048)
    rows = [
        {"prompt": "A post.", "generated": "It."},
        {"prompt": "long " * 500, "generated": "It."},
    ]
    write_rows("given.jsonl", rows)
    result = cli.command(
        f"eval summarization --summaries given.jsonl --judge-model local:{judge} --out out"
    )
    assert "do not fit in the judge's context" in result.ok().err

    tokenizer, model = AutoTokenizer.from_pretrained(judge), with_transformers(judge)
    for criterion in CRITERIA:
        text = tokenizer.apply_chat_template(
            question(criterion, "A post.", "It."), add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer.encode(text + "Score:")
        with torch.no_grad():
            weights = [
                sum(
                    torch_log_probs(model, prompt, [tokenizer.encode(s)]).sum().exp()
                    for s in (d, f" {d}")
                )
                for d in "12345"
            ]
        expected = sum(i / 4 * weight for i, weight in enumerate(weights)) / sum(weights)
        found = read("out/rollouts.json")[0]["geval_scores"][criterion.name]
        assert found == pytest.approx(float(expected), abs=1e-4)


def test_rouge_equals_rouge_scores_and_the_script_is_the_command(cli):
    pairs = [("The cats were running home", "a cat runs home, quickly"), ("", "Nothing was said")]
    write_rows("given.jsonl", [{"Prompt": "P", "Generated": g, "Reference": r} for g, r in pairs])
    script = ROOT / "evaluation/evaluate_summarization.py"
    subprocess.run(
        [sys.executable, script, "--summaries=given.jsonl", "--no-judge", "--out=out"], check=True
    )
    oracle = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    for row, (text, reference) in zip(read("out/rollouts.json"), pairs, strict=True):
        expected = {name: score.fmeasure for name, score in oracle.score(reference, text).items()}
        assert row["scores"] == expected | {"words": len(text.split())}


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--base-model-only", ["OPENAI_API_KEY", "--judge-model local:", "--no-judge"]),
        ("--no-judge", ["Name a model"]),
        ("--no-judge --checkpoint-dir nowhere", ["nowhere is not a folder"]),
        ("--no-judge --summaries posts.jsonl", ["no generated column"]),
        ("--base-model-only --judge-base-url localhost:80", ["must start with http"]),
        ("--base-model-only --num-examples 0", ["-1 for all"]),
        ("--no-judge --base-model-only --data one.jsonl", ["no held-out rows", "--split all"]),
    ],
)
def test_bad_usage_is_refused_before_any_model_is_loaded(cli, flags, phrases):
    write_rows("one.jsonl", [{"prompt": "P"}])
    cli.command(f"eval summarization {flags}").fails(2, *phrases)
    assert not Path("eval-rollouts").exists()


@pytest.fixture
def says_seven(cli, tiny):
    """A checkpoint that was taught to answer 7, and a test file on which that is half right."""
    write_rows("sums.jsonl", [{"question": f"Sum {i}?", "answer": "7"} for i in range(40)])
    shutil.copytree(tiny("llama"), "model")
    Path("model/generation_config.json").unlink()  # It counts the digits among the end tokens.
    flags = "--lora-rank 0 --lr 0.01 --steps 25 --batch-size 2 --max-tokens 4 --dtype fp32"
    cli.command(f"train --algo sft --model model --data sums.jsonl {flags} --out run").ok()
    answers = ["3 + 4\n#### 7", "#### 1,200", "$7.00", "-7"]
    write_rows(
        "test.jsonl", [{"question": f"Sum {i}?", "answer": a} for i, a in enumerate(answers, 40)]
    )


@pytest.mark.usefixtures("says_seven")
def test_gsm8k_accuracy_its_interval_and_pass_at_k(cli):
    cli.command(
        "eval gsm8k --checkpoint-dir run --data test.jsonl --out out "
        "--num-samples 4 --temperature 2"
    ).ok()
    summary, rows = read("out/summary.json"), read("out/rollouts.json")
    assert [row["scores"]["accuracy"] for row in rows] == [True, False, True, False]
    assert summary["accuracy"] == 0.5
    assert summary["confidence_intervals"]["accuracy"] == pytest.approx([0.15, 0.85], abs=1e-3)
    assert len({sample for row in rows for sample in row["samples"]}) > 1
    assert (
        0 < summary["means"]["pass@1"] <= summary["means"]["pass@2"] <= summary["means"]["pass@4"]
    )
    write_rows("test.jsonl", [{"question": "Why?", "answer": "Because."}])
    cli.command("eval gsm8k --checkpoint-dir run --data test.jsonl").fails(
        2, "test.jsonl, line 1: the answer holds no number"
    )


@pytest.mark.usefixtures("says_seven")
def test_own_rewards_give_results_that_compare_reads(cli):
    flags = "eval reward --checkpoint-dir run --split all --num-examples 10"
    cli.command(f"{flags} --out tuned").ok()
    cli.command(f"{flags} --out base --base-model-only").ok()
    result = cli.command("eval compare --baseline-run base --candidate-run tuned").ok()
    assert "The candidate is better (reward +1.000)" in result.out
    assert read("tuned/against__base/comparison.json")["metrics"]["reward"]["p_value"] == 0.5**10

    Path("r.py").write_text("def f(completions, answer): return [len(completions[0] + answer[0])]")
    cli.command(f"{flags} --reward r.py:f:2 --out own").ok()
    assert read("own/summary.json")["means"]["reward"] == 4
    cli.command("eval compare --baseline-run base --candidate-run own").fails(
        2, "different rewards"
    )
