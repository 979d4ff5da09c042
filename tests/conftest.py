import contextlib
import functools
import gc
import importlib
import logging
import os
import signal

import pytest

from tests.support import BACKENDS, LIGHT_BACKEND, PYTHONPATH, tiny_models
from tests.support.backends import (
    AS_GPU,
    MAY_HAVE_GPU,
    SKIPS_FUSING,
    backend_named,
    leave_the_gpu,
    without_fusing,
)
from tests.support.hosts import Lab
from tests.support.jobs import Jobs
from tests.support.matrices import ALL_FAULTS, skip_all_but_samples
from tests.support.nearby import three_hosts
from tests.support.runs import Cli

for variable in [name for name in os.environ if name.startswith("MLXCLUSTER_")]:
    del os.environ[variable]
if LIGHT_BACKEND == "mlx":  # Before a test file imports MLX, which would then not use OpenBLAS.
    importlib.import_module("mlxcluster.backends.mlx.setup")
gc.set_threshold(500_000)  # Until all is imported.


@pytest.hookimpl(trylast=True)  # After -k has chosen.
def pytest_collection_modifyitems(items):
    skip_all_but_samples(items)
    # The longest go first, so that no worker is left alone with one at the end. That also gives one
    # worker the tests of several hosts, which mostly wait, while the others keep the cores busy.
    items.sort(key=lambda x: ("lab" not in x.fixturenames, not x.get_closest_marker("real_model")))


def pytest_collection_finish():
    os.environ["PYTHONPATH"] = PYTHONPATH  # No sooner, or xdist's workers would inherit it.
    # Or garbage collections would keep walking all of torch and transformers.
    gc.set_threshold(20_000, 10, 200)
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def model_index_cache(tmp_path_factory):
    """For `site/sitecustomize.py`."""
    os.environ["MODEL_INDEX_CACHE"] = str(tmp_path_factory.mktemp("model-index"))


@pytest.fixture(autouse=MAY_HAVE_GPU)
def on_the_cpu_at_first():
    leave_the_gpu()


@pytest.fixture(params=[*BACKENDS, *(AS_GPU if MAY_HAVE_GPU else AS_GPU[:1])])
def xp(request):
    saves_time = request.param == "mlx-as-gpu" and SKIPS_FUSING
    with without_fusing() if saves_time else contextlib.nullcontext():
        yield backend_named(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model of that family."""

    @functools.cache
    def folder(family, saved_as="float32"):
        return tiny_models.build(family, tmp_path_factory.mktemp(family), saved_as)

    return folder


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    with contextlib.closing(Jobs()) as started:
        yield started


@pytest.fixture
def lab(jobs):
    with Lab() as hosts:
        yield hosts
        jobs.close()


@pytest.fixture
def on(jobs, lab):
    return three_hosts(jobs, lab)


@pytest.fixture
def cli(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if not ALL_FAULTS:  # Drawing is most of a small evaluation's time. serve/test_page.py looks.
        monkeypatch.setattr("evaluation.report._histogram", lambda name, values: "")
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {name: signal.getsignal(getattr(signal, name)) for name in names}
    runner = Cli(tiny("llama"), capsys)
    yield runner
    runner.close()
    logging.getLogger("mlxcluster.backends").setLevel(logging.NOTSET)  # `doctor` silences it.
    for name, handler in handlers.items():
        signal.signal(getattr(signal, name), handler)
