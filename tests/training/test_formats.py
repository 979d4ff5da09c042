"""What earlier releases stored still opens. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pytest

from tests.support import BACKENDS, ROOT
from tests.support.runs import column, completions, steps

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


def test_a_config_of_format_1_repeats_its_run(cli):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    cli.run(["train", "--config", "lora/config.yaml", "--out", "again"]).ok()
    assert completions("again") == completions("lora")
