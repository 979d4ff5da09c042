"""Monitors of ranks that are threads, trading notes over real heartbeats."""

import json
import os
import signal
import statistics
import threading
import time

import numpy as np
import pytest

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.telemetry import monitor, registry, run_state
from mlxcluster.cluster.telemetry.monitor import Monitor
from mlxcluster.cluster.telemetry.registry import RegistryEntry
from mlxcluster.collectives import Group
from mlxcluster.errors import PeerLost
from tests.support.jobs import until
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def quick(jobs, monkeypatch):
    monkeypatch.setattr(monitor, "TICK_S", 0.05)


def watched(size, work):
    def rank_main(group):
        with Monitor("demo", "run", "starting") as mine:
            mine.attach(group, [f"node-{rank}" for rank in range(size)])
            result = work(group, mine)
            group.barrier()
            return result

    return on_ranks(size, rank_main, timeout=2)


def seen(condition):
    until(lambda: (now := telemetry.snapshot("run")) and condition(now), 20)
    return telemetry.snapshot("run")


def test_a_busy_rank_is_heard_and_named_as_holding_the_others_up():
    def work(group, mine):
        mine.update({"step": 7, "loss": np.float32(group.rank), "grad_norm": float("nan")})
        mine.log(f"hello from {group.rank}", "info")
        mine.log("all say so", "event")
        if group.rank == 1:  # The others are in the barrier meanwhile.
            return seen(lambda s: len(s["logs"]) == 3 and s["slowest"])

    snapshot = watched(3, work)[1]
    assert [(row["rank"], row["loss"]) for row in snapshot["nodes"]] == [(0, 0), (1, 1), (2, 2)]
    assert snapshot["slowest"]["node"] == "node-1"
    assert {(x["node"], x["text"]) for x in snapshot["logs"]} == {
        (f"node-{rank}", f"hello from {rank}") for rank in range(3)
    }
    assert [event["text"] for event in snapshot["events"]] == ["all say so"]
    json.dumps(snapshot, allow_nan=False)
    assert telemetry.snapshot("run")["state"] == "finished"


def test_a_stop_and_a_lone_reporter_reach_a_machine_with_another_state_folder(tmp_path):
    monitors = [Monitor("demo", "run", "starting") for _ in range(2)]
    monitors[1].entry = RegistryEntry(tmp_path / "elsewhere" / "run")

    def work(group):
        with monitors[group.rank] as mine:
            mine.stop_requested()
            mine.attach(group, ["a", "b"])
            group.barrier()
            if group.rank == 0:
                mine.report({"step": 5, "loss": 0.25})
                telemetry.request_stop("run")
            until(mine.stop_requested, 20)
            group.barrier()

    on_ranks(2, work, timeout=2)
    for there in (each.entry.read() for each in monitors):
        assert (there["state"], there["curves"]["loss"]["values"]) == ("stopped", [0.25])


@pytest.mark.parametrize(("is_asked", "state"), [(True, "stopped"), (False, "failed")])
def test_a_script_whose_other_rank_obeys_a_stop_first_has_not_failed(monkeypatch, is_asked, state):
    monkeypatch.setattr(monitor, "TICK_S", 600)
    with pytest.raises(PeerLost), Monitor("demo", "run", "starting"):
        if is_asked:
            telemetry.request_stop("run")
        raise PeerLost(1, "rank 1 was interrupted")
    assert telemetry.snapshot("run")["state"] == state


def test_a_flood_of_any_text_fits_the_heartbeats():
    def work(group, mine):
        for _ in range(300):
            mine.log("\x01\ud800😀" * 1000, "info")
        mine.report({f"{i}" + "\x01" * 500: "\x01" * 500 for i in range(100)})
        assert len(mine.write()) < 1 << 16
        seen(lambda s: {line["node"] for line in s["logs"]} == {"node-0", "node-1"})

    watched(2, work)
    assert len(telemetry.snapshot("run")["logs"]) <= 600


def test_a_lost_node_keeps_its_row_and_the_others_are_renumbered():
    state = run_state.RunState("demo", "run", "running")
    state.regroup(["a", "b", "c"])
    state.hear("a", {"host": "first", "step": 3})
    state.regroup(["b", "c"])
    rows = state.snapshot()["nodes"]
    assert [(row["node"], row["rank"]) for row in rows] == [("b", 0), ("c", 1), ("a", None)]
    assert (rows[2]["host"], rows[2]["status"]) == ("first", "lost")


def test_a_long_curve_is_thinned_to_the_means_of_its_stretches():
    values, curve = np.random.default_rng(0).normal(size=10_000).tolist(), run_state.Curve()
    for step, value in enumerate(values, 1):
        curve.add(step, value)
        curve.add(step, 99.0)  # Redone.
    points = list(zip(curve.stored()["steps"], curve.stored()["values"], strict=True))
    assert (
        run_state.MAX_POINTS / 2 <= len(points) <= run_state.MAX_POINTS and points[-1][0] == 10_000
    )
    for (start, _), (end, mean) in zip([(0, 0), *points], points, strict=False):
        assert mean == pytest.approx(statistics.fmean(values[start:end]))


def test_the_run_folder_keeps_the_last_picture(tmp_path):
    with pytest.raises(RuntimeError), telemetry.watching("demo", "run"):
        telemetry.log("before the group")
        telemetry.attach(Group())
        telemetry.plan(total_steps=9, folder=tmp_path, history=[{"step": 1, "loss": 3.0}])
        telemetry.metrics({"step": 2, "loss": 2.0, "skipped": "text"})
        telemetry.samples(
            [{"completion": c, "reward": r} for c, r in zip("abc", (1, None, -1), strict=True)]
        )
        raise RuntimeError("out of luck")
    kept = registry.read_snapshot(tmp_path / "dashboard.json")
    assert (kept["state"], kept["error"], kept["step"]) == ("failed", "out of luck", 2)
    assert kept["curves"] == {"loss": {"last": 2.0, "steps": [1, 2], "values": [3.0, 2.0]}}
    assert [sample["completion"] for sample in kept["samples"]] == ["a", "c"]
    assert [(x["node"], x["text"]) for x in kept["logs"]] == [("0", "before the group")]


def test_who_never_asks_about_a_stop_is_interrupted(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored after `&`.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt), telemetry.watching("demo", "run"):
        telemetry.request_stop("run")
        time.sleep(20)
    assert telemetry.snapshot("run")["state"] == "stopped"
    with telemetry.watching("demo", "run"):  # The old request is void.
        assert not telemetry.stop_requested() and not RegistryEntry.of("run").is_asked_to_stop


def test_old_entries_go_and_a_live_one_stays():
    with telemetry.watching("demo", "long"):
        for number in range(registry.KEPT_ENDED + 5):
            with telemetry.watching("demo", f"short-{number}"):
                pass
        assert RegistryEntry.of("long").is_under(os.getpid())
    assert len(registry.entries()) <= registry.KEPT_ENDED + 2


def test_a_state_folder_that_cannot_be_written_fails_no_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "file" / "home"))
    with telemetry.watching("demo", "run"):
        telemetry.attach(Group())
        time.sleep(0.2)
        assert "monitor" in [thread.name for thread in threading.enumerate()]
    assert telemetry.snapshot("run") is None


@pytest.mark.skipif(os.name == "nt", reason="needs a shell script")
def test_caffeinate_lives_as_long_as_the_work(tmp_path, monkeypatch):
    program, said = tmp_path / "caffeinate", tmp_path / "said"
    program.write_text(f'#!/bin/sh\necho $$ "$@" > {said}\nexec sleep 60\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with telemetry.watching("demo", "run"):
        until(lambda: said.exists() and said.read_text())
    pid, *flags = said.read_text().split()
    assert flags == ["-i", "-s", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
