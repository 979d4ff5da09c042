"""What is reported as held out was neither trained on nor used to choose a checkpoint."""

from pathlib import Path

import pytest

from tests.support.runs import column, lines, read, write_rows


def save(name, numbers):
    Path(name).parent.mkdir(exist_ok=True)
    write_rows(name, [{"prompt": f"Post {i}", "completion": f"A {i}"} for i in numbers])


def numbers(prompts):
    return {int(prompt.split()[1]) for prompt in prompts}


@pytest.fixture
def evaluate(cli):
    def run(flags, out="scores"):
        result = cli.command(f"eval reward --reward length --max-tokens 2 --out {out} {flags}")
        return result, result.code == 0 and numbers(
            column(read(f"{out}/rollouts.json"), "document")
        )

    return run


def test_keep_best_chooses_on_rows_from_training_and_the_test_rows_are_all_scored(cli, evaluate):
    save("data/train.jsonl", range(50))
    save("data/test.jsonl", range(47, 60))
    done = cli.train("--data data --keep-best --steps 2 --prompts-per-step 25 --group-size 2").ok()
    validated = numbers(column(lines("run/validation.jsonl"), "prompt"))
    trained = numbers(column(lines("run/rollouts.jsonl"), "prompt"))
    assert validated
    assert validated <= set(range(50)) - trained
    assert "left out: 3" in done.err
    assert evaluate("--checkpoint-dir run/best")[1] == set(range(50, 60))


def test_the_rows_that_chose_the_best_step_are_not_scored(cli, evaluate):
    save("data/train.jsonl", range(10))
    save("data/valid.jsonl", range(10, 20))
    cli.train("--data data --keep-best --steps 1").ok()
    validated = numbers(column(lines("run/validation.jsonl"), "prompt"))
    result, scored = evaluate("--checkpoint-dir run/best")
    assert scored == set(range(10, 20)) - validated
    assert "--keep-best chose its step by are left out: 3" in result.err
    assert evaluate("--checkpoint-dir run --split validation", "all")[1] == set(range(10, 20))


def test_other_data_is_held_against_what_every_stage_trained_on(cli, evaluate):
    for stage, rows in (("first", range(5)), ("second", range(5, 10))):
        save(f"{stage}/train.jsonl", rows)
        save(f"{stage}/test.jsonl", [99])
    cli.train("--data first --steps 1 --out one").ok()
    cli.train("--data second --steps 1 --model one").ok()
    save("more/test.jsonl", range(3, 14))
    result, scored = evaluate("--checkpoint-dir run --data more/test.jsonl")
    assert scored == set(range(10, 14))
    assert "trained on are left out: 7" in result.err
    save("same/test.jsonl", range(5))
    evaluate("--checkpoint-dir run --data same", "none")[0].fails(2, "All 5 rows", "--split all")


def test_a_sorted_file_is_sampled_the_same_each_time(evaluate, tiny):
    save("data/test.jsonl", range(500))
    flags = f"--model-name {tiny('llama')} --data data"
    assert evaluate(f"{flags} --num-examples -1", "all")[1] == set(range(500))
    first, again = (evaluate(f"{flags} --num-examples 40", out)[1] for out in "ab")
    assert first == again
    assert len(first) == 40
    assert {i // 100 for i in first} == set(range(5))


def test_a_pretrained_checkpoint_is_evaluated_and_exported(cli, evaluate):
    Path("corpus.txt").write_text("".join(f"Line {i}.\n" for i in range(300)))
    flags = "--data corpus.txt --seq-len 128 --batch-size 2 --steps 1 --device cpu --out run"
    cli.command(f"train --algo pretrain {flags}").ok()
    save("data/test.jsonl", range(3))
    evaluate("--checkpoint-dir run")[0].fails(2, "Pass --data")
    cli.command("eval summarization --checkpoint-dir run --data data --no-judge --out s").ok()
    assert read("s/summary.json")["num_examples"] == 3
    cli.command("export run --out shipped").ok()
