"""What earlier releases stored still opens. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pytest

from mlxcluster.training.keeper import warn_if_left_behind
from tests.support import BACKENDS, ROOT
from tests.support.runs import column, completions, lines, steps

FORMAT_1 = ROOT / "tests/fixtures/format-1"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("run", ["lora", "full"])
def test_a_run_of_format_1_resumes_as_it_went_on_then(cli, run, backend):
    """Each run has three steps in its journals, and its checkpoint of the first."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    assert "differ" not in cli.resume(f"{run} --backend {backend} --device cpu").ok().err
    assert Path(run, "step-000003").exists()
    assert completions(run) == completions(FORMAT_1 / run)
    expected = column(steps(FORMAT_1 / run), "grad_norm")
    assert column(steps(run), "grad_norm") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("passed_over", [[], ["train.csv", "more_posts.jsonl"]])
def test_sft_of_format_1_keeps_the_rules_that_it_began_with(cli, backend, passed_over):
    """Its rows have what is now read otherwise: two turns, spaces, long answers and overlap."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    for name in passed_over:
        Path("chats", name).write_text("prompt\nNever read\n")
    for total in (2, 3):  # The second resume is from a checkpoint of this release.
        done = cli.resume(f"sft --backend {backend} --device cpu --steps {total}").ok()
        assert "differ" not in done.err
    now, then = (lines(f"{run}/metrics.jsonl") for run in ("sft", FORMAT_1 / "sft"))
    for name in ("loss", "grad_norm", "val_loss"):
        expected = [line[name] for line in then if name in line]
        assert [line[name] for line in now if name in line] == pytest.approx(expected, rel=1e-3)


def test_a_config_of_format_1_repeats_its_run(cli):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    cli.run(["train", "--config", "lora/config.yaml", "--out", "again"]).ok()
    assert completions("again") == completions("lora")


def test_a_folder_that_release_1_left_behind_says_so(tmp_path, caplog):
    shutil.copytree(ROOT / "tests/fixtures/keeper-1", tmp_path / "run")
    warn_if_left_behind(tmp_path / "run")
    assert "may have gone on in studio:/runs/5f0c2a9e71b4/run" in caplog.text
