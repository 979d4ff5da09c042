"""Faults that a rank brings on itself, at a chosen phase of a step. A model file imports this.

A test writes [rank, phase, how] to the file that FAULT names, or "host N" for the rank. The rank
that it strikes takes the file away, and leaves its HOST number in `struck`. While there is a file
`hold-N` beside it, host N begins no step.

It lies outside the package `tests.support`, so that no rank has to import pytest.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mlxcluster.algorithms import Algorithm
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.elastic.view_change import ViewChange
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.lm.backward import Backward
from mlxcluster.training import recorder
from mlxcluster.training.feed import RoundFeed
from mlxcluster.training.loop import Loop

ARMED = Path(os.environ["FAULT"])
HOST = os.environ.get("HOST", "")
# A pause before each step. Ranks step all the while that a test waits, which takes CPU time.
STEP_S = float(os.environ.get("STEP_S", "0.12"))
now = {"rank": None}


def strike(phase):
    with contextlib.suppress(OSError, ValueError, TypeError):
        rank, when, how = json.loads(ARMED.read_text())
        if rank not in (now["rank"], f"host {HOST}") or when != phase:
            return
        ARMED.write_text(HOST)
        ARMED.rename(ARMED.with_name("struck"))
        if how == "cut":
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        elif HOST:  # The whole node, so no launcher is left to tell the others.
            os.killpg(0, getattr(signal, how))
        else:
            os.kill(os.getpid(), getattr(signal, how))


def wrap(owner, name, before=lambda *_: None, after=None):
    inner = getattr(owner, name)

    def wrapped(*args, **kwargs):
        before(*args)
        result = inner(*args, **kwargs)
        if after:
            strike(after)
        return result

    setattr(owner, name, wrapped)


def slow_down(loop, steps):
    now["rank"] = loop.algorithm.group.rank
    time.sleep(STEP_S)
    while (hold := ARMED.with_name(f"hold-{HOST}")).exists():
        hold.with_name(f"held-{HOST}").touch()
        time.sleep(STEP_S)


wrap(Loop, "_round", slow_down)
wrap(ViewChange, "run", lambda _: ARMED.with_name(f"seeking-{HOST}").touch())
wrap(Pipeline, "start", after="decoding")  # Here and below, other stages have passes under way.
wrap(Backward, "backward", lambda *_: strike("backpropagating"))
wrap(RoundFeed, "batch", after="sampling")
wrap(Algorithm, "gradient_sums", after="exchanging")  # The others are in the all-reduce.
wrap(Algorithm, "update", lambda *_: strike("updating"))
wrap(Fleet, "share", lambda *_: strike("committing"))
wrap(Loop, "_report", lambda *_: strike("committed"))
wrap(recorder, "save_streamed", lambda *_: strike("saving"))  # Half of a checkpoint is written.
wrap(Loop, "_checkpoint", after="saving")
wrap(Algorithm, "score", after="validating")
if "applications.grpo" in sys.modules:
    from applications.grpo.workload import GrpoWorkload

    wrap(GrpoWorkload, "validate", after="validating")
