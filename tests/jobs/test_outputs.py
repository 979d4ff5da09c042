"""A job destroys no file of its owner's, and its outputs are kept until they are home."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mlxcluster.cluster.launch import job_folder
from mlxcluster.jobs import contact, files
from mlxcluster.jobs.queue.reserve import BOOKKEEPING
from mlxcluster.jobs.worker import command_folders
from tests.jobs.test_commands import sh, status
from tests.support import ROOT, needs_posix
from tests.support.disks import fill, read, small_disk, write
from tests.support.jobs import until

pytestmark = needs_posix

MB = 1 << 20


@pytest.fixture
def small_home(jobs):
    """It must come before `queue`. The whole state folder is on a disk of 64 MB."""
    with small_disk("home", 64) as folder:
        yield folder


@pytest.fixture
def small_queue(jobs):
    """Only the queue's own files are short of room, as when its worker is another machine."""
    Path("home/jobs").mkdir(parents=True)
    with small_disk("home/jobs/files", 1) as folder:
        yield folder


def left_on_workers():
    return list(Path("home/jobs/commands").iterdir())


def test_a_large_output_that_other_jobs_write_to_stays_whole(queue, command):
    sh(command, f"head -c {70 * MB} /dev/zero > outputs/model").ok()
    go, model = Path("go").resolve(), Path("outputs/model")
    reader = f"touch {go}.on; until [ -e {go} ]; do sleep 0.05; done; wc -c < model"
    sh(command, reader, "--input outputs/model --detach").ok()
    until(Path("go.on").exists)
    writer = "wc -c < model; echo spoilt > model; [ $MLXCLUSTER_ATTEMPT = 2 ]"
    assert (
        sh(command, writer, "--input outputs/model --retries 1").ok().out.split()
        == [str(70 * MB)] * 2
    )
    go.touch()
    assert int(command("job logs 2 -f").ok().out) == model.stat().st_size == 70 * MB
    assert {path.stat().st_nlink for path in Path().rglob("*") if path.is_file()} == {1}
    model.write_text("edited")
    with small_disk("other-disk", 80):
        command("job fetch 1 --out other-disk").ok()
        assert Path("other-disk/model").stat().st_size == 70 * MB
    command("gc --older-than 0").ok()


def test_a_failed_job_replaces_nothing(queue, command):
    sh(command, "echo good > outputs/report.txt").ok()
    result = sh(command, "touch outputs/log; false > outputs/report.txt")
    result.fails(1, "outputs/failed-job-2")
    expected = {"report.txt": "good\n", "failed-job-2/report.txt": "", "failed-job-2/log": ""}
    assert read("outputs") == expected
    command("job fetch 2").ok()
    assert read("outputs") == expected


def test_a_job_replaces_an_earlier_jobs_file_but_sets_a_users_aside(queue, command):
    write({"outputs/mine.txt": "mine"})
    script = "cd outputs; echo $MLXCLUSTER_JOB_ID | tee mine.txt edited.txt > plain.txt"
    assert "It is now outputs/mine.before-job-1.txt" in sh(command, script).ok().err
    write({"outputs/edited.txt": "edited"})
    sh(command, script).ok()
    new = dict.fromkeys(("mine.txt", "edited.txt", "plain.txt"), "2\n")
    aside = {"mine.before-job-1.txt": "mine", "edited.before-job-2.txt": "edited"}
    assert read("outputs") == new | aside


def test_outputs_over_the_file_limit_wait_on_their_worker(queue, command, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 3)
    script = "cd outputs; for i in 1 2 3 4; do echo $i > $i; done"
    expected = {str(i): f"{i}\n" for i in range(1, 5)}
    sh(command, script, "--detach --retries 1").ok()
    assert "over 3 files" in command("job logs 1 -f").ok().err
    [held] = status(command, 1)["held_outputs"]
    assert (read(held["path"]), status(command, 1)["attempts"]) == (expected, 1)
    assert "Job 1 is kept" in command("gc --older-than 0").ok().out

    write({"blocked/4/mine": ""})
    command("job fetch 1 --out blocked").fails(2, "blocked/4: it is a folder", "job fetch 1")
    assert (read("blocked"), read(held["path"])) == ({"4/mine": ""}, expected)
    for _ in range(2):
        command("job fetch 1").ok()
    assert read("outputs") == expected
    until(lambda: not left_on_workers())
    command("job fetch 1 --out again").fails(1, f"{Path('outputs').absolute()}. No other copy")

    sh(command, script, "--detach").ok()
    command("job logs 2 -f").ok()
    assert json.loads(command("gc --older-than 0 --held --json").ok().out)["jobs"] == [1, 2]
    until(lambda: not left_on_workers())


def test_outputs_pass_through_a_queue_that_has_no_room(small_queue, queue, command):
    worker = queue.add("big", cores=3)
    script = f"cd outputs; echo $RANK > clash; [ $RANK = 1 ] || head -c {3 * MB} /dev/zero > large"
    sh(command, script, "-n 2 --detach").ok()
    assert "has no room" in command("job logs 1 -f").ok().err
    [held] = status(command, 1)["held_outputs"]
    assert f"on big, in {held['path']}" in " ".join(command("job status 1").ok().out.split())

    worker.close()
    command("job fetch 1 --out some").fails(1, held["path"], "not working for", "job fetch 1")
    assert read("some") == {"clash": "1\n"}
    queue.add("back")
    for _ in range(2):
        command("job fetch 1").ok()
        assert read("outputs") == {"clash": "0\n", "node-1/clash": "1\n", "large": "\0" * 3 * MB}
    until(lambda: not left_on_workers())

    write({"input": "x" * 2 * MB})
    sh(command, "true", "--input input").fails(1, "No space left", "mlxcluster gc")
    assert (len(list(small_queue.iterdir())), read("home/cache")) == (1, {})


def test_outputs_that_do_not_fit_at_home_can_be_fetched_elsewhere(queue, command):
    with small_disk("small", 1):
        write({"small/mine": "mine"})
        result = sh(command, f"head -c {2 * MB} /dev/zero > outputs/mine", "--out small")
        result.fails(2, "small has no room", "job fetch 1 --out DIR")
        assert read("small") == {"mine": "mine"}
    command("job fetch 1").ok()
    assert Path("outputs/mine").stat().st_size == 2 * MB


def test_what_a_killed_workers_job_had_written_is_fetched_later(command):
    begun = Path("begun").resolve()
    # The links take longer to check than a private queue takes to end.
    script = f"""echo step 9 > saved; ln -s $PWD/saved outputs
        mkdir outputs/links; seq 20000 | xargs ln -st outputs/links --; touch {begun}; sleep 600"""
    sh(command, script, "--detach").ok()
    until(begun.exists)
    [note] = Path("home/jobs").glob("here-*.json")
    os.kill(int(re.findall(r"\d+", note.name)[0]), 9)
    until(lambda: not contact.noted(contact.HERE))
    command("job fetch 1").ok()
    assert read("outputs") == {"saved": "step 9\n"}
    until(lambda: not contact.noted(contact.HERE))
    until(lambda: not left_on_workers(), 30)


def test_a_folder_with_outputs_that_cannot_be_sent_is_kept(queue, command):
    result = sh(command, "mkdir model; echo w > model/weights; ln -s ../model outputs/model").ok()
    [kept] = re.findall("its folder is kept: (.*)", result.err)
    queue.add("later").close()
    command("gc --older-than 0 --held").ok()
    assert read(kept) == {"model/weights": "w\n"}


@pytest.mark.parametrize("cause", ["printing", "another program"])
def test_a_queue_whose_disk_fills_says_so_and_goes_on_after_gc(small_home, queue, command, cause):
    lines = "seq 2500000"  # 19 MB
    for _ in range(1 + (cause == "printing")):
        sh(command, lines, "--detach").ok()
    until(lambda: not queue.scheduler.unfinished())
    job = len(json.loads(command("job list --json").ok().out)) + 1
    if cause == "printing":
        sh(command, lines).fails(1, "disk is full", "mlxcluster gc", f"job logs {job} -f")
    else:
        go = Path("go").resolve()
        sh(command, f"touch {go}.on; until [ -e {go} ]; do sleep 0.05; done; {lines}", "--detach")
        until(Path("go.on").exists)
        fill(small_home / "film")
        go.touch()
        command(f"job logs {job} -f").fails(1, "disk is full", "mlxcluster gc")
    fill(small_home / "film")
    queue.scheduler.store.reserve.make_room(0, BOOKKEEPING)  # That room is not for new jobs.
    sh(command, "true", "--detach").fails(1, "disk is full", "mlxcluster gc")
    assert json.loads(command("gc --older-than 0 --json").ok().out)["jobs"] == [*range(1, job)]
    assert shutil.disk_usage(small_home).free > 8 * MB
    if cause != "printing":
        Path(small_home, "film").unlink()
    printed = command(f"job logs {job} -f").ok().out
    assert printed.split() == [str(i) for i in range(1, 2500001)]
    assert status(command, job)["attempts"] == 1


def test_the_job_that_fills_the_disk_can_be_cancelled_and_removed(small_home, queue, command):
    sh(command, "yes").fails(1, "disk is full", "job cancel 1")
    for _ in range(8):  # Another program takes all that the waiting queue may release.
        queue.scheduler.tick()
        fill(small_home / "film")
    assert "is cancelled." in command("job cancel 1").ok().out
    command("gc --older-than 0").ok()
    assert sh(command, "echo again").ok().out == "again\n"


def test_gc_starts_a_private_queue_on_a_full_disk(small_home, command):
    sh(command, f"head -c {20 * MB} /dev/zero").ok()
    until(lambda: not contact.noted(contact.HERE))
    fill(small_home / "film")
    assert "Removed 1 job" in command("gc --older-than 0").ok().out
    assert sh(command, "echo again").ok().out == "again\n"
    until(lambda: not contact.noted(contact.HERE))


def test_a_users_files_in_the_state_folder_are_not_swept(queue, command):
    mine = dict.fromkeys(("cache/notes.txt", "jobs/files/cv/a", "jobs/work/thesis/a"), "mine")
    write({f"home/{name}": text for name, text in mine.items()})
    for name in ("cache/notes.txt", "jobs/files/cv"):
        os.utime(f"home/{name}", (0, 0))
    queue.add("new").close()
    command("gc --older-than 0").ok()
    assert {name: Path("home", name).read_text() for name in mine} == mine


def test_a_holding_of_format_1_is_found(jobs):
    shutil.copytree(ROOT / "tests/fixtures/holding-1", "home/jobs/commands")
    [found] = command_folders.unattended()
    assert (found.job, read(found.here)) == (7, {"outputs/report.txt": "Done.\n"})


@pytest.mark.parametrize("written", [{}, {"work/shard-1": "new", "work/notes": "changed"}])
def test_an_agent_removes_what_it_was_sent_and_keeps_what_its_script_wrote(jobs, written):
    with contextlib.suppress(KeyboardInterrupt), job_folder.holding("0" * 12) as folder:
        with folder.receiving():
            write({folder.path / name: "sent" for name in ("work/notes", "inputs/0/model")})
        write({folder.path / "work/__pycache__/own.pyc": "", folder.path / "nodes": "a"})
        write({folder.path / name: text for name, text in written.items()})
        raise KeyboardInterrupt
    assert folder.path.exists() == bool(written)
    assert {x: text for x, text in read(folder.path).items() if "/" in x and text} == written
