"""A peer that goes wrong in the middle of a collective."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mlxcluster import PeerLost
from tests.support import ROOT, needs_posix
from tests.support.ranks import listen, on_ranks, open_group

# Rank 3 of 4, in a process that signals itself while it is reducing.
VICTIM = """
import os, signal, sys, threading
import numpy as np
from tests.support.ranks import listen, open_group

ports = list(map(int, sys.argv[2:]))
group = open_group(3, 4, listen(), lambda rank: ("127.0.0.1", ports[rank]), timeout_s=2)
threading.Timer(0.3, os.kill, (os.getpid(), getattr(signal, sys.argv[1]))).start()
while True:
    group.all_reduce(np.ones(1 << 20))
"""


@needs_posix
@pytest.mark.parametrize(("signal", "how"), [("SIGKILL", "died"), ("SIGSTOP", "nothing for 2 s")])
def test_every_survivor_names_the_rank_that_failed(signal, how):
    listeners = [listen() for _ in range(3)]
    addresses = [listener.getsockname() for listener in listeners]

    def survivor(rank):
        with open_group(rank, 4, listeners[rank], addresses.__getitem__, timeout_s=2) as group:
            group.moment = " at step 7"
            while True:
                group.all_reduce(np.ones(1 << 20))

    command = [sys.executable, "-c", VICTIM, signal, *(str(port) for _, port in addresses)]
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

    assert on_ranks(2, work, timeout_s=1) == [2, 2]


def test_a_rank_that_is_alive_but_stuck_is_not_waited_for_forever():
    given_up = threading.Event()

    def work(group):
        try:
            return given_up.wait(30) if group.rank == 1 else group.barrier()
        finally:
            given_up.set()

    error = on_ranks(2, work, raises=True, stall_timeout_s=0.5)[0]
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


@needs_posix
def test_a_job_that_is_suspended_as_a_whole_goes_on():
    script = """
import time
from tests.support.ranks import on_ranks

def work(group):
    group.barrier()
    print(end=".", flush=True)
    for _ in range(20):  # Rank 0 waits, so it acts on any failure that it has noted.
        time.sleep(0.1 * bool(group.rank))
        group.barrier()

on_ranks(4, work, timeout_s=1)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as job:
        job.stdout.read(4)
        for _ in range(2):
            psutil.Process(job.pid).suspend()
            time.sleep(1.5)
            psutil.Process(job.pid).resume()
            time.sleep(0.3)
        assert job.wait(30) == 0
