"""The queue's decisions, with the test as its workers."""

import itertools
import random
import secrets
import shutil
import sqlite3
from collections import Counter
from dataclasses import asdict

import pytest

from mlxcluster import units
from mlxcluster.errors import InputError
from mlxcluster.jobs.queue import pool, reports, scheduler
from mlxcluster.jobs.queue.pool import WorkerLink, leader_address
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.spec import Needs, Spec
from tests.support import ROOT
from tests.support.machines import GB, machine

CRASH = {"reason": "exited with code 3.", "exit_code": 3}


class Hand:
    """It keeps what it was told to start, until the test ends that."""

    def __init__(self, name, **resources):
        self.id, self.resources = secrets.token_hex(4), machine(name, **resources)
        self.runs, self.started, self.stopped, self.numbers = {}, [], [], itertools.count(1)
        self.is_deaf = False

    def call(self, queue):
        hello = {"worker": self.id, "is_own": False, "resources": asdict(self.resources)}
        self.queue, self.is_deaf = queue, False
        self.member = queue.connect(hello | {"runs": list(self.runs)}, WorkerLink(self.hear, list))
        return self

    def hear(self, order, data):
        if order["kind"] == "start" and not self.is_deaf:
            self.runs[order["run"]] = order
            self.started.append(order["job"])
        elif order["kind"] == "stop" and not self.is_deaf:
            self.stopped.append(order["run"])

    def end(self, run=None, failure=None):
        order = self.runs.pop(run or next(iter(self.runs)))
        done = {"kind": "done", "run": order["run"], "job": order["job"], "failure": failure}
        self.queue.hear(self.member, done | {"number": next(self.numbers)})


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Each call is a restart. A worker that is away is lost at the next tick."""
    monkeypatch.setattr(pool, "GRACE_S", -1)
    stores = []

    def start(**options):
        for store in stores:
            store.close()
        stores[:] = [Store(tmp_path / "queue.sqlite")]
        return Scheduler(stores[0], **options)

    yield start
    for store in stores:
        store.close()


def submit(queue, calls=(), retries=0, key=None, **needs):
    spec = Spec(
        name="a job", command=() if calls else ["true"], needs=Needs(**needs), retries=retries
    )
    request = {"key": key or secrets.token_hex(16), "session": "", "sender": "me", "listing": {}}
    return queue.submit(request, spec, calls)


def events(queue, job):
    found, _ = reports.records(queue, {"job": job, "after": 0, "kinds": ["event"]})
    return "\n".join(event["text"] for event in found)


def test_a_job_goes_to_the_emptiest_worker_that_fits_and_says_why(start):
    queue = start()
    Hand("air", cores=4, metal=True).call(queue)
    Hand("pi", cores=16, memory_gb=2).call(queue)
    studio = Hand("studio", cores=8, memory_gb=64, metal=True).call(queue)
    job = submit(queue, memory_bytes=4 * GB)
    assert studio.started == [job]
    assert reports.status(queue, job)["placement"] == {
        "studio": "chosen, with 8 of 8 cores and 64 GB free",
        "air": "passed over, with 4 of 4 cores and 8 GB free",
        "pi": "has 2 GB",
    }


def test_a_job_that_can_never_run_is_refused_with_each_workers_reason(start):
    queue = start()
    Hand("air", metal=True, frameworks={"mlx": "1"}).call(queue)
    Hand("box", gpus=1, memory_gb=4, frameworks={"torch": "2"}).call(queue)
    with pytest.raises(InputError) as refusal:
        submit(queue, accelerator="cuda", memory_bytes=6 * GB, frameworks=["torch"])
    assert str(refusal.value).split("\n") == [
        "No worker can run this job, which needs 1 core, 6 GB, cuda, torch.",
        "  air: has no cuda, cannot import torch",
        "  box: has 4 GB",
    ]
    with pytest.raises(InputError, match=r"Only 2 workers .* on each of 3 nodes"):
        submit(queue, nodes=3)
    assert reports.jobs(queue, 10) == []


def test_a_wide_job_takes_all_its_nodes_or_none_and_is_not_starved(start):
    queue = start()
    a, b = (Hand(name, cores=1).call(queue) for name in "ab")
    first, wide, late = submit(queue), submit(queue, nodes=2), submit(queue)
    assert (a.started, b.started) == ([first], [])
    assert "a has 0 of 1 core" in events(queue, wide)
    assert reports.status(queue, late)["placement"]["b"] == f"is kept for job {wide}"
    a.end()
    assert (a.started, b.started) == ([first, wide], [wide])
    a.end(failure=CRASH)
    assert b.stopped == list(b.runs)
    assert reports.status(queue, wide)["state"] == "running"  # Until its last process is gone.
    b.end(failure={"reason": "was stopped.", "exit_code": 1})
    found = reports.status(queue, wide)
    assert (found["exit_code"], found["reason"]) == (3, "failed on a: it exited with code 3.")
    assert late in a.started + b.started


def test_a_job_that_waits_for_a_gpu_holds_up_no_other_and_a_map_holds_up_none(start):
    queue = start()
    box = Hand("box", cores=4, gpus=2).call(queue)
    gpu_jobs = [submit(queue, accelerator="cuda") for _ in range(3)]
    assert sorted(order["gpus"] for order in box.runs.values()) == [[0], [1]]
    assert reports.status(queue, gpu_jobs[2])["placement"] == {"box": "has its GPUs in use"}
    many, short = submit(queue, [b""] * 50), submit(queue)
    assert box.started == [*gpu_jobs[:2], many]
    box.end()
    box.end()
    assert box.started[3:] == [gpu_jobs[2], short, many]


def test_after_a_restart_nothing_is_lost_and_nothing_runs_twice(start):
    queue = start()
    hand = Hand("a").call(queue)
    running = submit(queue, key="0" * 32)
    hand.is_deaf = True  # The queue dies with this order unsent.
    unsent, waiting = submit(queue), submit(queue)

    assert start(is_private=True).unfinished() == []  # It is not for a private queue to touch.
    hand.call(queue := start())
    assert submit(queue, key="0" * 32) == running
    for _ in range(3):
        hand.end()
    assert hand.started == [running, unsent, waiting]
    assert [(x["state"], x["attempts"]) for x in reports.jobs(queue, 9)] == [("succeeded", 1)] * 3


def test_a_worker_that_comes_back_too_late_is_noticed(start):
    queue = start()
    a = Hand("a").call(queue)
    job = submit(queue, retries=1)
    b = Hand("b").call(queue)
    queue.disconnect(a.member)
    queue.tick()
    assert b.started == [job]
    assert a.call(queue).stopped == list(a.runs)
    a.end()
    assert reports.status(queue, job)["state"] == "running"
    assert "may have run in part, and that worker was lost. Attempt 2 of 2" in events(queue, job)
    assert "had succeeded, too late to count" in events(queue, job)


def test_a_job_whose_workers_have_all_gone_does_not_wait_for_ever(start, monkeypatch):
    queue = start()
    hand = Hand("a").call(queue)
    job = submit(queue, retries=1)
    queue.disconnect(hand.member)
    queue.tick()
    assert reports.status(queue, job)["state"] == "queued"
    monkeypatch.setattr(scheduler, "STRANDED_S", 0)
    queue.tick()
    assert "of waiting. No worker can run" in reports.status(queue, job)["reason"]


@pytest.mark.parametrize("seed", range(5))
def test_under_random_faults_no_worker_is_overbooked_and_every_job_ends_once(start, seed):
    dice, queue, jobs = random.Random(seed), start(), {}
    hands = [Hand(f"w{i}", cores=2 + i, memory_gb=4, gpus=1).call(queue) for i in range(3)]
    for _ in range(150):
        hand, roll = dice.choice(hands), dice.random()
        if roll < 0.25:
            needs = {"cores": dice.randint(1, 2), "memory_bytes": dice.randint(0, 3) * GB}
            needs["accelerator"], calls = (
                dice.choice(["any", "cuda"]),
                [b""] * dice.choice([0, 0, 3]),
            )
            retries, nodes = dice.randint(0, 2), 1 if calls else dice.randint(1, 3)
            jobs[submit(queue, calls, retries, nodes=nodes, **needs)] = retries
        elif roll < 0.8 and hand.runs and not hand.is_deaf:
            hand.end(dice.choice(list(hand.runs)), dice.choice([None, None, CRASH]))
        elif 0.8 < roll < 0.84 and jobs:
            queue.cancel(dice.choice(list(jobs)))
        elif 0.84 < roll < 0.88:
            hand.is_deaf = True
        elif 0.88 < roll < 0.92:
            queue.disconnect(hand.member)
            queue.tick()
            hands[hands.index(hand)] = Hand(hand.member.name, cores=3, gpus=1).call(queue)
        elif roll > 0.94:
            queue = start()
            for hand in hands:
                hand.call(queue)
        for hand in hands:
            held = [order for run, order in hand.runs.items() if run not in hand.stopped]
            gpus = [gpu for order in held for gpu in order["gpus"]]
            assert len(gpus) == len(set(gpus))
            for name in ("cores", "memory_bytes"):
                assert sum(x["spec"]["needs"][name] for x in held) <= getattr(hand.resources, name)
    for hand in hands:
        hand.call(queue)
    while busy := [hand for hand in hands if hand.runs]:
        busy[0].end()
    found = reports.jobs(queue, 1000)
    assert {job["state"] for job in found} <= {"succeeded", "failed", "cancelled"}
    assert all(job["attempts"] <= jobs[job["id"]] + 1 for job in found)
    ends, _ = reports.records(queue, {"session": "", "after": 0, "kinds": ["end"]})
    assert Counter(end["job"] for end in ends) == Counter(list(jobs))


def test_each_node_is_told_an_address_of_node_0_that_it_can_reach():
    own, left, right = (
        WorkerLink(list, list, *ends)
        for ends in [("127.0.0.1",) * 2, ("10.0.0.2", "10.0.0.1"), ("10.9.0.2", "10.9.0.1")]
    )
    assert [leader_address([own, left, right], i) for i in (1, 2)] == ["10.0.0.1", "10.9.0.1"]
    assert leader_address([own, left], 0) == "10.0.0.1"  # Or it would listen on loopback alone.
    assert leader_address([left, own], 1) == "10.0.0.2"
    assert leader_address([own, own], 1) == "127.0.0.1"


def test_a_store_of_version_1_opens_and_goes_on(start, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/queue-1", tmp_path, dirs_exist_ok=True)
    queue = start()
    found = [(job["name"], job["state"], job["exit_code"]) for job in reports.jobs(queue, 10)]
    assert found == [("hello", "succeeded", 0), ("oops", "failed", 3), ("later", "queued", None)]
    assert reports.records(queue, {"job": 1, "after": 0, "kinds": ["output"]})[1] == b"hello\n"
    [order] = Hand("new").call(queue).runs.values()
    assert (order["job"], order["spec"]["variables"]) == (3, {"MODE": "fast"})


def test_a_newer_or_damaged_store_is_refused_and_left_as_it_is(tmp_path):
    newer, damaged = tmp_path / "newer", tmp_path / "damaged"
    sqlite3.connect(newer).execute("PRAGMA user_version = 2").connection.close()
    damaged.write_text("not a database, " * 20)
    for path, phrase in ((newer, "newer mlxcluster"), (damaged, "move it away")):
        before = path.read_bytes()
        with pytest.raises(InputError, match=phrase):
            Store(path)
        assert path.read_bytes() == before


def test_sizes_and_times_as_people_type_them():
    sizes = {"8GB": 8 * GB, " 8 gib": 8 * GB, "8": 8 * GB, "512M": GB // 2, "1.5g": 3 * GB // 2}
    assert {text: units.parse_size(text, "") for text in sizes} == sizes
    times = {"90": 90, "1d": 86400, "1h30m": 5400, "2 Hours": 7200, "0.5 min": 30, "0s": 0}
    assert {text: units.parse_duration(text, "") for text in times} == times
    for parse, text in itertools.product(
        (units.parse_size, units.parse_duration), ("", "-1", "1,5", "nan", "8 cows", "5ms")
    ):
        with pytest.raises(InputError, match="--flag must be"):
            parse(text, "--flag")


def test_a_worker_that_was_held_up_by_a_full_disk_has_time_to_call_again(start):
    hand = Hand("a").call(queue := start())
    job = submit(queue)
    queue.stall(hand.member, "The queue's disk is full.")
    queue.disconnect(hand.member)
    queue.tick()
    hand.call(queue).end()
    assert reports.status(queue, job)["state"] == "succeeded"
