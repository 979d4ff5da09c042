"""A peer that goes wrong in the middle of a collective."""

import contextlib
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from mlxcluster import PeerLost
from mlxcluster.transport import frames
from tests.support import ROOT, needs_posix
from tests.support.jobs import until
from tests.support.ranks import on_ranks, open_group, open_listener

HUGE = frames.header(frames.Kind.DATA, 0, 1 << 60)
# Rank 3 of 4, in a process that signals itself while it is reducing.
VICTIM = """
import os, signal, sys, threading
import numpy as np
from tests.support.ranks import open_listener, open_group

group = open_group(open_listener(3, 4), int(sys.argv[2]), timeout=2)
threading.Timer(0.3, os.kill, (os.getpid(), getattr(signal, sys.argv[1]))).start()
while True:
    group.all_reduce(np.ones(1 << 20))
"""


@needs_posix
@pytest.mark.parametrize(("signal", "how"), [("SIGKILL", "died"), ("SIGSTOP", "nothing for 2 s")])
def test_every_survivor_names_the_rank_that_failed(signal, how):
    listeners = [open_listener(rank, 4) for rank in range(3)]

    def survivor(rank):
        with open_group(listeners[rank], listeners[0].port, timeout=2) as group:
            group.moment = " at step 7"
            while True:
                group.all_reduce(np.ones(1 << 20))

    command = [sys.executable, "-c", VICTIM, signal, str(listeners[0].port)]
    with subprocess.Popen(command, cwd=ROOT) as victim, ThreadPoolExecutor(3) as pool:
        try:
            errors = [
                future.exception(40) for future in [pool.submit(survivor, r) for r in range(3)]
            ]
        finally:
            victim.kill()
    for error in errors:
        assert isinstance(error, PeerLost)
        assert error.rank == 3
        assert str(error).startswith("rank 3 (")
        assert how in str(error)
        assert str(error).endswith("during all_reduce at step 7")


def test_a_slow_rank_is_waited_for():
    def work(group):
        time.sleep(3 * group.rank)
        return group.all_reduce(1)

    assert on_ranks(2, work, timeout=1) == [2, 2]


def test_a_rank_that_is_alive_but_stuck_is_not_waited_for_forever():
    given_up = threading.Event()

    def work(group):
        try:
            return given_up.wait(30) if group.rank == 1 else group.barrier()
        finally:
            given_up.set()

    error = on_ranks(2, work, raises=True, stall_timeout=0.5)[0]
    assert error.rank == 1
    assert "--stall-timeout" in str(error)


def test_an_exception_on_one_rank_reaches_the_others():
    def work(group):
        if group.rank == 1:
            raise ValueError("a bad row")
        group.barrier()

    errors = on_ranks(3, work, raises=True)
    assert [(e.rank, "failed: a bad row" in str(e)) for e in errors[::2]] == [(1, True)] * 2


def test_a_rank_that_leaves_early_is_named():
    errors = on_ranks(2, lambda group: group.rank or group.barrier(), raises=True)
    assert errors[0].rank == 1
    assert "left the job during barrier" in str(errors[0])


@pytest.mark.parametrize(
    "wait",
    [lambda group: group.recv(1), lambda group: group.barrier(async_op=True).wait()],
    ids=["recv", "handle"],
)
def test_a_reset_connection_is_named_however_a_rank_waits(wait):
    def work(group):
        if group.rank == 0:
            return wait(group)
        for peer in group._team.mesh.peers.values():
            for link in (peer.control, peer.data, peer.messages):
                link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                link.close()

    error = on_ranks(2, work, raises=True)[0]
    assert (error.rank, "died or lost its connection" in str(error)) == (1, True)


def test_polling_for_a_message_notices_a_loss():
    def work(group):
        if group.rank == 2:
            raise ValueError("a bad row")
        for _ in range(2000):
            with contextlib.suppress(TimeoutError):
                group.recv(1 - group.rank, timeout=0)
            time.sleep(0.01)

    assert [error.rank for error in on_ranks(3, work, raises=True)[:2]] == [2, 2]


def test_after_a_loss_every_further_call_fails_the_same_way():
    def work(group):
        for _ in range(0 if group.rank else 2):
            with pytest.raises(PeerLost, match="left the job"):
                group.all_reduce(np.ones(100_000))

    on_ranks(2, work)


@pytest.mark.parametrize("channel", ["data", "messages", "control"])
def test_a_frame_that_declares_a_huge_size_is_refused_unread(channel):
    def work(group):
        if group.rank == 1:
            link = getattr(group._team.mesh.peers[0], channel)
            link._sealer and link._sealer.seal(HUGE, link._sealed)
            link.sock.send(link._sealed[:32] if link._sealer else HUGE)
            return group.recv(0)
        return group.barrier() if channel == "data" else group.recv(1)

    error = on_ranks(2, work, raises=True)[0]
    assert (error.rank, f"announced {1 << 60} bytes" in str(error)) == (1, True)


@needs_posix
def test_a_job_that_is_suspended_as_a_whole_goes_on():
    script = """
import time
from tests.support.jobs import until
from tests.support.ranks import on_ranks

def work(group):
    group.barrier()
    print(end=".", flush=True)
    for _ in range(20):  # Rank 0 waits, so it acts on any failure that it has noted.
        time.sleep(0.1 * bool(group.rank))
        group.barrier()

on_ranks(4, work, timeout=1)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as job:
        job.stdout.read(4)
        for _ in range(2):
            psutil.Process(job.pid).suspend()
            time.sleep(1.5)
            psutil.Process(job.pid).resume()
            time.sleep(0.3)
        assert job.wait(30) == 0


def test_heartbeats_carry_notes_to_a_rank_that_is_busy():
    def work(group):
        heard = {}
        note = bytes([group.rank]) * 60_000
        group.carry(SimpleNamespace(write=lambda: note, read=heard.__setitem__))
        until(lambda: len(heard) == 2)
        group.barrier()
        return heard

    assert on_ranks(3, work, timeout=2)[1] == {0: b"\0" * 60_000, 2: b"\2" * 60_000}
