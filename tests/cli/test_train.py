"""The command, as a user meets it."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from applications.grpo import APPLICATION
from mlxcluster.backends.cpu.kernels import loading
from mlxcluster.cli.logs import Logs
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.lm import budget
from tests.support import BACKENDS, LIGHT_BACKEND
from tests.support.runs import column, completions, lines, steps, validations, write_rows


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_learns_and_tells_how_much(cli, backend):
    flags = "--reward length --target-tokens 2 --steps 15 --group-size 8 --val-examples 6"
    result = cli.train(f"{flags} --backend {backend}").ok()
    before, after = column(validations("run"), "val_reward")
    assert after > before / 2 > -10
    assert f"{before:+.3f} before, {after:+.3f} after" in result.out
    assert "mlxcluster train -r run --steps 30" in result.out.splitlines()[-1]
    assert "\x1b" not in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algo ppo", "--algo must be one of classify, distill, dpo, grpo, pretrain, sft"),
        ("--group-sise 4", "Did you mean --group-size?"),
        ("--group-size 1", "--group-size must be at least 2"),
        ("--steps ten", "--steps must be a whole number"),
        ("--temperature 0", "--temperature must be at least 0.01"),
        ("--epochs 1", "--steps and --epochs exclude each other"),
        ("--lr", "expected one argument"),
        ("--local=torch,jax", "--local does not know 'jax'"),
        ("--local=1000", "--local takes 1 to 64 ranks"),
        ("--device abacus --backend torch", "cannot use the device 'abacus'"),
        ("--config qwen2.5", "Did you mean qwen2.5-0.5b?"),
        ("--data ./nowhere", "--data ./nowhere does not exist"),
        ("--data ./nowhere -n 2", "error: --data ./nowhere does not exist"),
        ("--model ./nowhere", "The model './nowhere' is not a folder"),
        ("--model .", "has no config.json"),
        ("--prompt-column body", "no body column (found: prompt, completion)"),
        ("--chat-template absent.jinja", "Cannot read --chat-template absent.jinja"),
        ("--max-tokens 512", "leaves no room for a prompt"),
        ("--max-prompt-tokens 5", "No prompt fits in 5 tokens"),
        ("-r nowhere", "holds no checkpoint"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(cli, flags, message):
    cli.train(flags).fails(2, message)
    assert not Path("run").exists()


def test_bad_input_on_several_ranks_is_reported_once(cli):
    result = cli.train("--local torch,torch --prompt-column body").fails(2, "no body column")
    assert result.err.count("error:") == 1


@pytest.mark.parametrize(
    ("row", "flags", "task", "rewards"),
    [
        (
            {"prompt": "P", "completion": "C"},
            "--task summarize",
            "summarize",
            "overlap (ROUGE-L, at 5 tokens)",
        ),
        ({"Question": "P", "Answer": "#### 4"}, "--task gsm8k", "gsm8k", "correct + 0.5 x format"),
        (
            {"prompt": "P", "completion": "C"},
            "--reward bleu:2 --reward meteor",
            "custom",
            "2 x bleu + meteor",
        ),
        ({"prompt": "P"}, "--reward r.py:f", "custom", "f"),
    ],
)
def test_a_dry_run_names_the_task_and_shows_a_row(cli, row, flags, task, rewards):
    write_rows("posts.jsonl", [row])
    Path("r.py").write_text("def f(**_): ...")
    out = cli.train(f"--dry-run {flags}").ok().out
    assert f"Task    {task}" in out
    assert f"Reward  {rewards}\n" in out
    assert "<|im_start|>user P<|im_end|> <|im_start|>assistant" in " ".join(out.split())
    assert ("<|im_start|>system" in out) == ("custom" not in task)
    assert not Path("run").exists()


def test_a_reward_that_needs_references_says_so(cli):
    write_rows("posts.jsonl", [{"prompt": "P", "tldr": "T"}])
    cli.train().fails(
        2,
        "GRPO with no --reward needs reference answers",
        "found: prompt, tldr",
        "--completion-column",
    )


@pytest.mark.parametrize(
    ("rule", "fate", "left"), [("cut", "cut in the middle", 2), ("skip", "skipped", 1)]
)
def test_long_prompts_are_counted(cli, rule, fate, left):
    Path("data").mkdir()
    write_rows("data/train.jsonl", [{"prompt": "short"}, {"prompt": "long " * 999}])
    write_rows("data/test.jsonl", [{"prompt": "held out"}])
    result = cli.train(f"--data data --reward length --long-prompts {rule} --steps 1").ok()
    assert f"Prompts over 500 tokens are {fate}: 1 of them" in result.err
    assert f"{left} training and 1 test prompts" in result.out


def test_tied_rewards_are_warned_about(cli):
    Path("r.py").write_text("def f(completions): return [1] * len(completions)")
    assert "nothing is being learned" in cli.train("--reward r.py:f").ok().err
    assert column(steps("run"), "grad_norm") == [0, 0, 0]


def test_a_step_whose_completions_are_all_masked_is_skipped_and_counted(cli):
    result = cli.train("--mask-truncated --max-tokens 1 --top-p 1e-9 --steps 30")
    result.fails(1, "20 steps in a row were skipped", "--max-tokens")
    assert column(steps("run"), "skipped") == ["it has no token to train on"] * 19


def test_a_run_that_fails_before_its_first_step_can_be_repeated(cli):
    Path("r.py").write_text("def f(completions): return [float('nan')] * len(completions)")
    cli.train("--reward r.py:f").fails(1, "r.py:f returned nan for posts.jsonl, line")
    cli.train().ok()
    assert column(validations("run"), "step") == [0, 3]


def test_epochs_and_no_validation(cli, tiny):
    result = cli.run(
        f"train --model {tiny('gpt2').as_posix()} --epochs 1.5 --prompts-per-step 20 "
        "--max-tokens 4 --group-size 2 --val-examples 0 --dtype fp32 --out run".split()
    ).ok()
    assert column(lines("run/metrics.jsonl"), "step") == [1, 2, 3]  # The sample has 32 prompts.
    assert "on training prompts, steps 1 and 3" in result.out


def test_a_checkpoint_is_a_model_to_start_from(cli):
    cli.train("--out first").ok()
    cli.train("--model first --lr 0 --steps 1").ok()
    assert validations("run")[0] == validations("first")[-1] | {"step": 0}
    assert validations("first")[0] != validations("first")[-1] | {"step": 0}
    cli.resume("run --steps 2").ok()
    assert len(completions("run")) == 24


@pytest.mark.parametrize("recipe", [path.stem for path in APPLICATION.recipes.iterdir()])
def test_every_recipe_runs_with_flags_over_it(cli, recipe):
    cli.train(f"--config {recipe} --steps 1 --tools none").ok()  # This template has no calls.
    assert len(steps("run")) == 1


def test_flags_win_over_a_file_and_the_sample_only_fills_in(tmp_path):
    (tmp_path / "c.yaml").write_text("lr: 0.5\nseed: 3\nreward: [bleu]\n")
    flags = ["--config", str(tmp_path / "c.yaml"), "--seed", "4", "--reward", "length"]
    settings = parse_train_arguments(flags).settings
    assert (settings.lr, settings.seed, settings.reward) == (0.5, 4, ("length",))
    assert (
        settings.target_tokens,
        parse_train_arguments(["--data", "x"]).settings.target_tokens,
    ) == (
        24,
        None,
    )


def test_a_users_own_modules_in_the_working_folder_break_nothing(cli):
    Path("applications").mkdir()
    for name in ("evaluation.py", "applications/__init__.py", "torch_compat.py", "yaml.py"):
        Path(name).write_text("raise ImportError('mine')")
    cli.finish(cli.spawn(cli.train_arguments(f"--local {LIGHT_BACKEND} --steps 1"))).ok()
    assert len(steps("run")) == 1


@pytest.mark.parametrize("log", [budget.log, loading.log])
def test_any_rank_shows_a_warning_about_its_own_machine(cli, capsys, log):
    Logs(rank=1)
    log.warning("of this rank")
    logging.getLogger("mlxcluster.training").warning("of every rank")
    assert capsys.readouterr().err == "warning: of this rank\n"


def test_help_loads_neither_framework():
    command = [sys.executable, "-X", "importtime", "-m", "mlxcluster", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--prompts-per-step" in done.stdout
    assert "numpy" in imported
    assert not imported & {"torch", "mlx", "transformers"}


@pytest.mark.parametrize(
    ("line", "unused"),
    [("train --algo pretrain --help", "applications.grpo"), ("join --help", "mlxcluster.lm")],
)
def test_a_command_does_not_import_what_only_others_need(line, unused):
    command = [sys.executable, "-X", "importtime", "-m", "mlxcluster", *line.split()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "mlxcluster.settings" in imported and unused not in imported


def test_the_environment_can_choose_the_backend(cli, monkeypatch):
    monkeypatch.setitem(os.environ, "MLXCLUSTER_BACKEND", "jax")
    cli.train().fails(2, "MLXCLUSTER_BACKEND is 'jax'")
    monkeypatch.setitem(os.environ, "MLXCLUSTER_BACKEND", "torch")
    assert "Ranks   torch, torch" in cli.train("--local=2 --dry-run").ok().out
