"""`@mlxcluster.remote`, against a queue and real workers on loopback."""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import linecache
import os
import random
import sys
import time
import xml.dom.minidom
from math import sqrt as root
from pathlib import Path

import numpy as np
import pytest

import mlxcluster
from mlxcluster.arrays import attach
from mlxcluster.jobs.functions import values
from mlxcluster.jobs.worker.runs import Reaper, Run
from tests.support import BACKENDS, ROOT, needs_mlx
from tests.support.jobs import until

SCALE = np.array([1.0, 2.0])
HANDLE = collections.deque()


class Shape:
    def twin(self):
        return Square(self.side)


@dataclasses.dataclass
class Square(Shape):
    side: float = 1.0

    @property
    def diagonal(self):
        return root(2) * self.side


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


@mlxcluster.remote
def measure(side, *, extra=0):
    HANDLE = "a local of the same name"
    tag = xml.dom.minidom.parseString("<tag/>").firstChild.tagName
    return Square(side).twin().diagonal * SCALE + extra, factorial(4), tag, HANDLE, os.getpid()


def test_a_function_travels_with_what_it_uses_and_a_plain_call_stays_here(queue):
    *here, pid = measure(3, extra=1)
    *there, other_pid = measure.submit(3, extra=1).result(60)
    np.testing.assert_equal(there, here)
    assert pid == os.getpid() != other_pid


def test_a_map_fans_out_and_keeps_its_order(queue, capfd):
    queue.add("other", cores=1)
    meeting = str(Path.cwd())

    @mlxcluster.remote
    def meet(i, j, label):
        Path(meeting, f"{os.getpid()}.pid").touch()
        while len(list(Path(meeting).glob("*.pid"))) < 3:
            time.sleep(0.01)
        time.sleep(0.02 * (8 - i))
        print("call", i)
        return f"{label}{i * j}"

    assert meet.map(range(8), range(8), label="#") == [f"#{i * i}" for i in range(8)]
    assert sorted(capfd.readouterr().out.splitlines()) == [f"call {i}" for i in range(8)]
    assert meet.map([], []) == []


def test_an_exception_comes_back_with_its_traceback(queue):
    def inner(x):
        return {}[x]

    @mlxcluster.remote(cores=2)
    def outer(x):
        if x == "exit":
            os._exit(5)
        return {"set": {1}, "slow": x == "slow" and time.sleep(600)}.get(x) or x == 0 or inner(x)

    with pytest.raises(KeyError) as caught:
        outer.map([0, "gone", 0])
    assert isinstance(caught.value, mlxcluster.RemoteError)
    line = inner.__code__.co_firstlineno + 1
    assert "Job 1 failed on head: call 1 raised KeyError: 'gone'" in str(caught.value)
    assert f'{__file__}", line {line}, in inner\n    return {{}}[x]' in str(caught.value)
    assert "serve.py" not in str(caught.value)
    assert "The result has the type set" in str(outer.submit("set").exception(60))
    assert "exited with code 5" in str(outer.submit("exit").exception(60))
    assert "timeout of 0.2 s" in str(outer.options(timeout=0.2).submit("slow").exception(60))

    running, waiting = outer.submit("slow"), outer.submit(0)
    assert running.cancel()
    assert concurrent.futures.wait([running, waiting], 60).done == {running, waiting}
    assert (running.cancelled(), waiting.result(), waiting.cancel()) == (True, True, False)


def test_calls_of_a_worker_that_leaves_are_tried_elsewhere(queue):
    worker, marks = queue.add("big", cores=3), str(Path.cwd())

    flags = argparse.Namespace(retries=1)  # Neither sendable, nor needed there.

    @mlxcluster.remote(
        retries=flags.retries,
    )
    def once_slow():
        if not (mark := Path(marks, "mark")).exists():
            mark.touch()
            time.sleep(600)
        return "done"

    future = once_slow.submit()
    until(Path("mark").exists)
    worker.close()
    assert future.result(60) == "done"


def test_what_cannot_be_sent_is_refused_by_its_type_before_anything_is(jobs):
    loop = []
    loop.append(loop)
    cases = {
        r"argument side\[1\]\['k'\] has the type pathlib\S*Path": [0, {"k": Path()}],
        "type bytes": b"",
        "key of .* type tuple": {(1, 2): 3},
        "type numpy.ndarray of object": np.array([None]),
        "type numpy.ma.*MaskedArray": np.ma.array([1]),
        "type .*Square": Square(),
        "holds itself": loop,
    }
    for phrase, value in cases.items():
        with pytest.raises(TypeError, match=phrase):
            measure.submit(value)

    def uses_handle():
        return HANDLE

    with pytest.raises(TypeError, match=r"HANDLE, which uses_handle uses, .*collections.deque"):
        mlxcluster.remote(uses_handle).submit()
    with pytest.raises(TypeError, match="lambda"):
        mlxcluster.remote(lambda: 1).submit()
    with pytest.raises(TypeError, match="missing a required argument"):
        measure.submit()
    with pytest.raises(TypeError, match="Did you mean retries"):
        mlxcluster.remote(retrys=1)(uses_handle)
    assert not Path("home").exists()


def test_a_notebooks_function_takes_its_own_modules_along(queue, monkeypatch):
    Path("kit").mkdir()
    Path("kit/__init__.py").write_text("from .parts import twice")
    Path("kit/parts.py").write_text("import beside\ndef twice(x): return beside.TWO * x")
    Path("beside.py").write_text("TWO = 2")
    Path("late.py").write_text("ONE = 1")
    monkeypatch.syspath_prepend(".")
    cell = "import kit\nclass A:\n  def x(self): return 20\n"
    cell += "def f():\n  import late\n  return kit.twice(A().x()) + late.ONE\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), notebook := {"__name__": "notebook"})
    assert mlxcluster.remote(notebook["f"]).submit().result(60) == 41


def test_a_function_goes_only_where_its_framework_is(queue):
    torch = pytest.importorskip("torch")
    queue.scheduler.pool.members[queue._worker.id].resources.frameworks.clear()

    def ones():
        return torch.ones(1)

    def zeros():
        import mlx.core

        return mlx.core.zeros(1)

    for function, name in ((ones, "torch"), (zeros, "mlx")):
        with pytest.raises(mlxcluster.ClusterError, match=f"head: cannot import {name}"):
            mlxcluster.remote(function).submit()


@pytest.mark.parametrize("seed", range(3))
def test_any_nest_of_values_comes_out_as_it_went_in(seed):
    dice = random.Random(seed)
    leaves = [None, True, -(1 << 70), 0.1, float("inf"), "é\ud800", {"array": 1}, np.float32(2)]
    leaves += [
        np.zeros((0, 3)),
        np.array(1, "uint8"),
        np.arange(6).reshape(2, 3).T,
        np.ones(2, ">f4"),
    ]

    def make(depth):
        items = [make(depth - 1) for _ in range(dice.randint(0, 4))] if depth else None
        keyed = dict(zip([1, "1", "tuple", "dict"], items or (), strict=False))
        return dice.choice(leaves if items is None else [items, tuple(items), keyed])

    for value in (make(depth) for depth in (0, 1, 2, 3) * 10):
        back = values.decode(values.encode(value, ""))
        assert repr(back) == repr(value).replace("'>f4'", "float32")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_array_keeps_its_framework_and_dtype(backend):
    xp = attach(backend, "cpu")
    x = xp.astype(xp.asarray(np.arange(6.0).reshape(2, 3)), "bfloat16").T
    back = values.decode(values.encode(x, ""))
    assert (type(back), back.dtype, back.tolist()) == (type(x), x.dtype, x.tolist())


@needs_mlx
def test_the_mlx_example(queue, jobs):
    job = jobs.start([sys.executable, ROOT / "scripts/examples/jobs/power_mlx.py"])
    assert f"{(5 + root(5)) / 2:.4f}" in job.finish().ok().out


def test_a_late_stop_of_a_call_spares_the_interpreter_that_it_gave_back(tmp_path):
    run = Run({"run": "a", "spec": {"name": "f", "needs": {}}}, None, None)
    reaper = Reaper(tmp_path / "a", tmp_path, [sys.executable, "-c", ""], dict(os.environ))
    with run._watch(reaper):
        reaper.process.communicate(timeout=60)
    run.stop()
    assert not (tmp_path / "a/stop").exists()
