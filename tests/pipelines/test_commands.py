"""`eval` and `generate` give the same on a split model as on a whole one."""

import io
import sys

import pytest

from tests.support import needs_mlx
from tests.support.elastic import CODE
from tests.support.matrices import long_matrix
from tests.support.runs import read

pytestmark = needs_mlx

SPLIT = "--local mlx,torch --parallel pipeline"


def test_generate_reads_its_prompt_from_standard_input(built, cli, monkeypatch):
    command = f"generate {built('hybrid')} --quantize 4 --max-tokens 12 --device cpu"
    whole = cli.command(f"{command} --prompt=-Hello --backend mlx").ok().out.strip()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"-Hello\n")))
    split = cli.command(f"{command} {SPLIT}").ok()
    assert whole and split.out.strip() == whole
    cli.command(f"{command} --prompt x --max-memory 5MB").fails(2, "does not fit")


@pytest.fixture
def judged(built, cli):
    """A checkpoint that remembers its judge."""
    flags = (
        f"--model {built('dense')} --quantize 4 --reward geval --judge-model local:{built('judge')}"
    )
    cli.train(f"{flags} --steps 1 --prompts-per-step 1 --group-size 2 --val-examples 0").ok()


@pytest.mark.parametrize(
    "command", ["summarization --judge-model local:{}", pytest.param("reward", marks=long_matrix)]
)
def test_eval_splits_both_the_model_and_its_judge(built, judged, cli, command):
    command = f"eval {command.format(built('judge'))} --checkpoint-dir run --num-examples 1"
    cli.command(f"{command} --backend torch --out whole").ok()
    assert cli.command(f"{command} {SPLIT} --out split").ok().err.count("of 2 stages") == 2
    for ours, theirs in zip(*(read(f"{x}/rollouts.json") for x in ("split", "whole")), strict=True):
        assert ours["generated"] == theirs["generated"]
        scores = "geval_scores" if "geval_scores" in ours else "scores"
        assert ours[scores] and ours[scores] == pytest.approx(theirs[scores], abs=1e-4)


@pytest.mark.parametrize(
    ("parallel", "splits"), [pytest.param("auto", 0, marks=long_matrix), ("pipeline", 2)]
)
def test_eval_on_two_hosts_uses_a_judge_that_only_the_first_has(
    built, judged, on, parallel, splits
):
    flags = f"--checkpoint-dir run --num-examples 1 --parallel {parallel} --backend mlx -n 2"
    first = on(0, f"eval reward {flags} --out shared", MLXCLUSTER_CODE=CODE)
    on(1, "join --backend mlx", hiding=[built("judge")], MLXCLUSTER_CODE=CODE).finish().ok()
    assert first.finish().ok().err.count("of 2 stages") == splits
    assert read("shared/rollouts.json")[0]["scores"]["reward"] > 0
