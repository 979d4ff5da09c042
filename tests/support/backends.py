"""Backends by name, where "-as-gpu" after it means a GPU's code, as with MLXCLUSTER_AS_GPU=1."""

import functools
import importlib
import os
from unittest import mock

import pytest

from mlxcluster.arrays import load_backend
from tests.support import BACKENDS, needs_mlx

AS_GPU = [pytest.param("mlx-as-gpu", marks=needs_mlx), "torch-as-gpu"]
on_gpu_paths = pytest.mark.parametrize("xp", AS_GPU, indirect=True)
on_all_paths = pytest.mark.parametrize("xp", [*BACKENDS, *AS_GPU], indirect=True)


@functools.cache
def backend_named(name):
    usual = load_backend(name.removesuffix("-as-gpu"), "cpu")
    if name == usual.name:
        return usual
    with mock.patch.dict(os.environ, MLXCLUSTER_AS_GPU="1"):
        return importlib.import_module(f"mlxcluster.backends.{usual.name}.arrays").attach("cpu")
