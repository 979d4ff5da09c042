"""Distillation as a user runs it."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest

import mlxcluster
from mlxcluster import trl as ported
from mlxcluster.algorithms.nodes import PROCESS_BYTES, Node
from mlxcluster.cli.inputs import pack
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.tui.dashboard import pages
from tests.distill.conftest import ROWS
from tests.pipelines.parts import assert_same_run, weights
from tests.support import needs_mlx, needs_posix, tiny_models
from tests.support.elastic import await_step
from tests.support.language_models import relative_error
from tests.support.runs import column, lines, read, steps, train_in_threads


def held_out(run):
    return [line for line in lines(f"{run}/metrics.jsonl") if "val_kl" in line]


@needs_mlx
def test_a_quantized_teacher_split_over_other_nodes_teaches_the_same(cli, flags, tmp_path):
    """The student is quantized too."""
    student = tiny_models.build("llama", tmp_path / "wide", hidden_size=64, intermediate_size=64)
    flags += f" --model {student} --quantize 4 --teacher-quantize 8"
    train_in_threads(["torch"], f"{flags} --out alone")
    train_in_threads(["torch"], f"{flags} --teacher-quantize none --steps 1 --out plain")
    assert 1e-6 < abs(steps("alone")[0]["kl"] - steps("plain")[0]["kl"]) < 0.1

    flags += " --teacher-on 1,2"
    roomy = [Node("", math.inf)] * 3
    whole = parse_train_arguments(flags.split()).plan().layout("float32", lambda _: roomy, None)
    flags += f" --max-memory {PROCESS_BYTES + int(whole.least_bytes[1]) - 1000}B"
    assert cli.command(f"train {flags} --local 3 --dry-run").ok().out.count("teacher's") == 2
    train_in_threads(["mlx", "torch", "mlx"], f"{flags} --out run")
    assert_same_run("run", "alone")
    expected = pytest.approx(column(held_out("alone"), "val_kl"), abs=1e-4)
    assert column(held_out("run"), "val_kl") == expected


def test_a_run_resumes_and_ranks_need_not_step_together(cli, flags):
    cli.command(f"train {flags} --backend torch --out alone").ok()
    cli.command(f"train {flags} --backend torch --steps 1 --val-examples 0 --out run").ok()
    assert "KL " in cli.resume("run --steps 2").ok().out
    assert relative_error(weights("run"), weights("alone")) < 1e-6
    train_in_threads(["torch"] * 2, f"{flags} --parallel diloco --out apart")
    for of, name in ((steps, "kl"), (held_out, "val_kl")):
        assert of("apart")[0][name] == pytest.approx(of("alone")[0][name], abs=1e-5)

    page = pages.draw(read("alone/dashboard.json"), pages.Place(), 80, 24, quiet_s=0, owns_run=True)
    shown = "".join(text for line in page for text, _ in line)
    kls = column(lines("alone/rollouts.jsonl")[-6:], "kl")
    assert f"best  kl {min(kls):.3f}" in shown and f"worst kl {max(kls):.3f}" in shown
    assert f"kl {steps('alone')[-1]['kl']:.3f} ● held out" in shown


@needs_mlx
@needs_posix
def test_the_student_takes_in_a_teacher_whose_node_is_lost(cli, flags):
    flags += " --prompts-per-step 1 --group-size 2 --max-tokens 2 --lr 0.001 --val-examples 0"
    endless = f"train {flags} --local mlx,mlx --teacher-on 1 --steps 100000 --out run"
    process, ranks = cli._start(endless.split())
    ranks[-1].kill()
    await_step("run", 1)
    process.terminate()
    assert "It is placed by memory instead" in cli.finish(process).err
    done = column(steps("run"), "step")
    assert done == list(range(1, len(done) + 1))
    train_in_threads(["mlx"], f"{flags} --steps {len(done)} --out alone")
    assert_same_run("run", "alone")


def test_from_python_a_tasks_reward_is_measured_as_grpo_does(tiny, teacher, flags):
    given = {"model": tiny("llama"), "data": "rows.jsonl", "task": "summarize", "backend": "torch"}
    given |= {"steps": 1, "max_tokens": 4, "prompts_per_step": 1, "group_size": 2}
    runs = mlxcluster.train(algo="distill", teacher=teacher, **given), mlxcluster.train(**given)
    ours, theirs = (lines(run / "metrics.jsonl") for run in runs)
    assert ours[0]["val_reward"] == theirs[0]["val_reward"] != 0
    assert ours[1]["reward"] == theirs[1]["reward"]


def test_a_token_that_the_teacher_has_no_row_for_is_the_last_that_is_trained(tiny, teacher, flags):
    """The student is the one with the more padded embedding."""
    flags += f" --model {teacher} --teacher {tiny('llama')} --temperature 100 --max-tokens 12"
    train_in_threads(["torch"], f"{flags} --steps 1 --val-examples 0 --out run")
    [step], kls = steps("run"), column(lines("run/rollouts.jsonl"), "kl")
    assert "skipped" not in step and step["grad_norm"] > 0
    assert 1 < max(kls) < 20


def test_a_vocabulary_of_the_same_size_with_other_meanings_is_refused(cli, flags, teacher):
    path = shutil.copytree(teacher, Path("other")) / "tokenizer.json"
    tokenizer = json.loads(path.read_text("utf-8"))
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer), "utf-8")
    result = cli.command(f"train {flags} --teacher other")
    result.fails(2, "another vocabulary", "in 2 ids", "'b' to the teacher and 'a' to the student")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--teacher ''", "needs --teacher"),
        ("--teacher ./none", "or a hub name, as --teacher"),
        ("--teacher-on 1,", "must be auto, beside, or ranks or hosts"),
        ("--teacher-on 1 --parallel diloco", "needs --parallel auto, dp or pipeline"),
        ("--teacher-on 5 --backend torch", "names 5, which is none of rank 0"),
        ("--parallel fsdp", "Pass --parallel pipeline"),
    ],
)
def test_bad_input(cli, flags, more, cause):
    cli.command(f"train {flags} {more}").fails(2, cause)


def test_prompts_are_cut_to_the_teachers_context(cli, flags, tmp_path):
    short = tiny_models.build("llama", tmp_path / "short", max_position_embeddings=48)
    Path("rows.jsonl").write_text(json.dumps({"prompt": "la " * 50}))
    out = cli.command(f"train {flags} --teacher {short} --backend torch --dry-run").ok().out
    assert 40 < int(re.search(r"line 1: (\d+) tokens", out)[1]) <= 48 - 5


def test_a_local_teacher_is_sent_to_nodes_that_join(teacher):
    assert str(teacher) in pack({"teacher": str(teacher)}).copies


def test_trls_trainer_is_the_command(tiny, teacher):
    args = ported.DistillationConfig("run", per_device_train_batch_size=3, beta=1.0)
    settings = ported.DistillationTrainer(tiny("llama"), teacher, args, train_dataset=ROWS).settings
    expected = {"algo": "distill", "teacher": teacher, "prompts_per_step": 3, "group_size": 1}
    assert expected.items() <= settings.items()
    args.beta = 0.5
    with pytest.raises(mlxcluster.ClusterError, match="The loss is the reverse KL"):
        ported.DistillationTrainer(tiny("llama"), teacher, args, train_dataset=ROWS)
