"""What earlier releases stored still opens. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pytest

from mlxcluster.training.lease import warn_if_left_behind
from mlxcluster.training.splits import data_of
from mlxcluster.training.upgrade import upgraded
from tests.support import BACKENDS, ROOT
from tests.support.runs import column, completions, lines, steps, write_rows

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


def test_a_run_of_format_1_keeps_its_lora_on_kv_b_proj(cli):
    test_a_run_of_format_1_resumes_as_it_went_on_then(cli, "mla", "torch")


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


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("run", ["moe-mlx", "moe-torch"])
def test_a_mixture_of_format_1_resumes_on_either_backend(cli, run, backend):
    """Its weights and moments have the names that its library gave them in memory."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    assert "differ" not in cli.resume(f"{run} --backend {backend} --device cpu").ok().err
    for name in ("loss", "grad_norm"):
        expected = column(steps(FORMAT_1 / run), name)
        assert column(steps(run), name) == pytest.approx(expected, rel=1e-4)


SYSTEM, USER = {"role": "system", "content": "s"}, {"role": "user", "content": "u"}
NOTE, DRAFT = {"role": "context", "content": "x"}, {"role": "assistant", "content": "draft"}


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": " u ", "completion": "a\n", "tools": "a saw", "system": "s"}, {}, ("u", "a")),
        ({"messages": [USER, DRAFT], "completion": "a"}, {}, ([USER], "a")),
        ({"messages": [NOTE, USER, DRAFT]}, {}, ([NOTE, USER], "draft")),
        ({"system": "s", "messages": [SYSTEM, USER, DRAFT]}, {}, ([SYSTEM, USER], "draft")),
        ({"prompt": "u", "answer": None, "response": "a"}, {}, ("u", None)),
        ({"a": "x ", "b": "y\n"}, {"prompt_template": "{a}: {b}."}, ("x: y.", None)),
    ],
)
def test_a_run_of_format_1_reads_its_rows_as_it_did(tmp_path, row, settings, expected):
    write_rows(tmp_path / "rows.jsonl", [row])
    stored = {"data": str(tmp_path / "rows.jsonl"), "system_prompt": "", **settings}
    [example] = data_of(upgraded(stored)).train
    assert (example.prompt, example.reference) == expected


@pytest.mark.parametrize("subset", ["", "data/", "posts/"])
def test_a_run_of_format_1_reads_the_files_that_it_did(tmp_path, subset):
    (tmp_path / subset).mkdir(exist_ok=True)
    for name in ("train", "train_extra", "test", "notes"):
        write_rows(tmp_path / f"{subset}{name}.jsonl", [{"prompt": name}])
    data = data_of(upgraded({"data": str(tmp_path), "system_prompt": ""}))
    assert [example.prompt for example in data.everything] == ["train", "train_extra", "test"]


def test_a_config_of_format_1_repeats_its_run(cli):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    cli.run(["train", "--config", "lora/config.yaml", "--out", "again"]).ok()
    assert completions("again") == completions("lora")


def test_a_folder_that_release_1_left_behind_says_so(tmp_path, caplog):
    shutil.copytree(ROOT / "tests/fixtures/keeper-1", tmp_path / "run")
    warn_if_left_behind(tmp_path / "run")
    assert "may have gone on in studio:/runs/5f0c2a9e71b4/run" in caplog.text
