"""`doctor --report`. With a GPU, every comparison with the CPU runs on it."""

import getpass
import importlib
import re
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from mlxcluster.doctor.child import CheckFailed
from mlxcluster.doctor.equality import Equality, Learned, compare
from mlxcluster.doctor.harness import open_harness
from mlxcluster.doctor.page import TITLE, Table, anonymized
from mlxcluster.doctor.random_model import TINY, write_model
from mlxcluster.doctor.report import Report
from mlxcluster.doctor.speed import Figure, Race
from tests.support import BACKENDS, LIGHT_BACKEND, needs
from tests.support.backends import has_gpu
from tests.support.matrices import ALL_FAULTS


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gpus_results_are_the_cpus(backend, monkeypatch):
    is_sample = not (ALL_FAULTS or has_gpu(backend))
    if is_sample and backend != LIGHT_BACKEND:
        pytest.skip("needs a GPU, or ALL_FAULTS=1")
    if is_sample:  # g++ would take a minute for the step's fused kernels.
        monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    with open_harness(backend, "auto", 300) as harness:
        checks = Equality(harness).checks()
        for name in ["GRPO in 4 bits"] if is_sample else checks:
            assert re.search("from the CPU's|12 of 12", checks[name]()), name


@pytest.mark.parametrize(
    ("update", "completions", "words"),
    [
        ([1, 2.01], ["a", "b"], "4e-03 from the CPU's"),
        ([1, np.nan], ["a", "b"], "nan from the CPU's"),
        ([1, 2], ["a", "c"], "only 1 of 2"),
    ],
)
def test_other_results_fail(update, completions, words):
    expected = Learned(np.array([1.0, 2.0]), ["a", "b"])
    with pytest.raises(CheckFailed, match=words):
        compare(Learned(np.array(update), completions), expected, 1e-3)


def test_a_check_that_hangs_or_fails_is_a_line_and_the_rest_go_on():
    children = psutil.Process().children()
    with open_harness("torch", "cpu", 60) as harness, open_harness("torch", "cpu", 1) as hasty:
        report = Report(harness, lambda *_: None)
        report.check("Hangs", lambda: hasty.start("time:sleep", 100).result().value)
        report.check("Raises", lambda: harness.start("os:stat", f"{Path.home()}/no x").result())
        report.check("Passes", lambda: harness.start("os.path:basename", "a/fine").result().value)
        absent = Race("Work", "steps/s", lambda: Figure(6, 2**30), "A peer", None, ["no_such"])
        present = absent._replace(theirs=lambda: Figure(2, 2**32), packages=[])
        report.race([absent, present, present._replace(theirs=lambda: 1 / 0)])
    text = report.markdown()
    assert report.failures == 3
    for line in (
        "**3 checks failed.**",
        "| Hangs | It did not finish within 1 s |",
        "No such file or directory: PATH |",
        "| Passes | passed | fine |",
        r"| Work | 6 steps/s | A peer | not run: pip install no\_such |",
        "| Work | 6 steps/s | A peer | 2 steps/s | 3.00 | 1 GB | 4 GB | 0.25 |",
        "| Work | 6 steps/s | A peer | failed |",
    ):
        assert line in text
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rank 1 (Janes-Mac.local) died", "rank 1 (NAME) died"),
        ("janes-mac.fritz.box refused jdoe.", "NAME refused NAME."),
        (
            "Cannot open /Users/Jane Doe/Tax return/x.bin for reading",
            "Cannot open PATH for reading",
        ),
        (r"No file 'C:\Users\Jane Doe\my model' here", "No file PATH here"),
        ("/Volumes/Jane's Disk is full", "PATH is full"),
        ("GET https://jane:pw@example.org/a failed", "GET URL failed"),
        ("from 192.168.1.7:80 to fe80::1c2:3%en0", "from ADDRESS:80 to ADDRESS"),
        (
            "[metal::malloc] c10::Error in torch 2.13.0",
            "[metal::malloc] c10::Error in torch 2.13.0",
        ),
    ],
)
def test_an_error_does_not_tell_whose_machine_it_is(monkeypatch, text, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "Janes-Mac.local")
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    assert anonymized(text, ["/Volumes/Jane's Disk"]) == expected


def test_an_error_stays_text_in_its_cell():
    last = Table("T", ["A"], rows=[["a | <b>\n[c](d) \x1b"]]).markdown().split("\n")[-1]
    assert last == r"| a \| \<b\> \[c\](d)   |"


def test_an_unusable_device_still_gives_a_page_which_replaces_only_a_report(cli):
    Path("notes.md").write_text("mine")
    cli.command("doctor --report --out notes.md").fails(2, "notes.md exists, and is no report")
    assert Path("notes.md").read_text() == "mine"
    cli.command("doctor --report --out no/such.md").fails(2, "Cannot write")
    cli.command("doctor --model gpt2").fails(2, "Pass --report too")
    Path("mlxcluster-report.md").write_text(f"{TITLE}\nof yesterday")
    failed = cli.command(f"doctor --report --backend {LIGHT_BACKEND} --device tpu")
    failed.fails(1, "1 of the checks failed")
    assert re.search(r"\| Device \| .*'tpu'", Path("mlxcluster-report.md").read_text())


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    write_model(folder := str(tmp_path_factory.mktemp("random") / "model"), TINY)
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_peers_do_the_work_that_they_are_timed_on(backend, random_model, request):
    peer = importlib.import_module(f"mlxcluster.backends.{backend}.peer")
    if backend == "mlx":  # g++ would take 15 s for the fused kernels of mlx-lm's step.
        peer.mx.disable_compile()
        request.addfinalizer(peer.mx.enable_compile)
    records = peer.generate(random_model, "cpu", "float32", [["a", "bc"], ["d"]], 3, 0.0)
    assert [record["tokens"] for record in records] == [6, 3]
    rows = [{"prompt": "a", "completion": "b"}] * 4
    assert len(peer.sft(random_model, "cpu", "float32", rows, 2, 1e-7)) == 2


@pytest.mark.skipif(not ALL_FAULTS, reason="needs ALL_FAULTS=1")
@needs("trl")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_report(cli, backend):
    cli.command(f"doctor --report --backend {backend}").ok()
    text = Path("mlxcluster-report.md").read_text()
    assert text.count("| passed |") == 8
    assert len(re.findall(r"/s \| \d+\.\d\d \|", text)) == 4
    assert "/" not in text.replace("/s ", "")
