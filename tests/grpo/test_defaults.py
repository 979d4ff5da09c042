"""With no task and no reward named, GRPO guesses none: it rewards agreement with the references."""

from pathlib import Path

import pytest

from mlxcluster.settings import read_yaml
from tests.support.runs import lines, write_rows
from tests.support.tiny_models import CHAT_TEMPLATE


@pytest.fixture
def grpo(cli, tiny):
    def run(answers, flags="--dry-run"):
        rows = [{"question": f"Q{i}?", "answer": answers[i % len(answers)]} for i in range(30)]
        write_rows("rows.jsonl", rows)
        return cli.command(
            f"train --model {tiny('llama')} --data rows.jsonl --device cpu --out run {flags}"
        )

    return run


def line(result, heading):
    [found] = [x for x in result.ok().out.splitlines() if x.startswith(heading)]
    return found.removeprefix(heading).strip()


@pytest.mark.parametrize(
    ("answers", "reward"),
    [
        (["9 + 9 = 18\n#### 18"], "correct"),
        (["18", "1,200"], "correct"),
        (["Hold the button for 5 seconds."], "overlap"),
        (["#### 18", "Paris"], "overlap"),
    ],
)
def test_the_reward_suits_the_references_and_no_system_prompt_is_added(grpo, answers, reward):
    result = grpo(answers)
    assert line(result, "Reward").split()[0] == reward
    assert line(result, "Prompt") == "<|im_start|>user"


def test_with_no_references_it_asks_for_a_reward(grpo):
    grpo([""]).fails(2, "needs reference answers", "--reward")


def test_completions_have_room_for_the_references(grpo):
    assert "up to 128 tokens" in line(grpo(["Yes"]), "Steps")
    assert "up to 250 tokens" in line(grpo(["Yes", "x" * 200]), "Steps")


def test_the_bundled_sample_keeps_its_task_and_rewards(cli, tiny):
    result = cli.command(f"train --model {tiny('llama')} --dry-run")
    assert line(result, "Reward") == "length (24 tokens) + rouge_l"
    assert "Summarize the post in one sentence.<|im_end|>" in result.out


def test_a_built_in_reward_that_applies_to_no_row_is_refused(grpo):
    grpo(["Hold the button."], "--task gsm8k").fails(2, "correct applies to no row")


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--reward r.py:never --steps 2", 1),
        ("--reward r.py:never --reward length --steps 2", 0),
        ("--reward r.py:never --reward length --steps 2 --prompts-per-step 15", 1),
        ("--reward r.py:once --reward length --steps 2 --prompts-per-step 15", 0),
    ],
)
def test_a_users_reward_that_applies_to_no_row_stops_the_run(grpo, flags, code):
    Path("r.py").write_text(
        "def never(prompts): return [None] * len(prompts)\n"
        "def once(prompts): return [1 if p == 'Q1?' else None for p in prompts]\n"
    )
    result = grpo(["A"], f"{flags} --max-tokens 2 --group-size 2")
    assert result.code == code
    assert ("never applies to no row" in result.err) == bool(code)


def test_a_tag_that_the_template_opens_counts_for_the_format_reward(grpo):
    Path("open.jinja").write_text(CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    grpo(["1"], "--reward format --chat-template open.jinja --steps 1 --max-tokens 4").ok()
    assert {row["reward"] for row in lines("run/rollouts.jsonl")} == {1 / 8}
    assert read_yaml(Path("run/config.yaml"))["system_prompt"] == ""
