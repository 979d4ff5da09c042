"""Ranks of `--local`, forked from a server that has already imported torch and transformers.

Those imports take five times as long as a tiny run does. Each rank is still a process of its own,
with its own environment and real sockets. Tests of how ranks start and stop use `Cli.spawn`.
"""

import atexit
import contextlib
import functools
import multiprocessing.forkserver
import os
import sys
from unittest import mock

import pytest

from mlxcluster.cli.main import main
from mlxcluster.cluster.launch import start
from mlxcluster.cluster.launch.supervisor import ProcessTree
from tests.support import ROOT

# MLX imports quickly, and must not start its threads before a fork.
PRELOADED = [
    __name__,
    "mlxcluster.cli.train",
    "mlxcluster.backends.torch.weights",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "applications.grpo.plan",
]


@contextlib.contextmanager
def forked_ranks(out, err):
    """Meanwhile, the ranks that this process launches append their output to those files."""

    def start_rank(words, spec):
        rank = _Rank(words, spec.environment(), (out, err))
        return ProcessTree(rank, rank.process.pid)

    with mock.patch.object(start, "start_rank", start_rank), mock.patch.dict(os.environ):
        yield


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)  # A test's own folder may shadow modules.
        patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # It is read on import.
        multiprocessing.forkserver.ensure_running()
    return context


class _Rank:
    def __init__(self, *arguments):
        self.process = _server().Process(target=_run, args=arguments)
        self.process.start()
        self.kill, self.wait = self.process.kill, self.process.join

    def poll(self):
        return self.process.exitcode


def _run(words, environment, files):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    code = main(words)
    atexit._run_exitfuncs()  # multiprocessing would skip them.
    sys.exit(code)
