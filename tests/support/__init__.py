"""What several test files share."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# For the processes that tests start.
PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests/support/site")])
TLDR = ROOT.parent / "shared/data/tldr"


def needs(package):
    absent = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(absent, reason=f"{package} is not installed")


def needs_program(*names):
    absent = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(absent), reason=f"{', '.join(absent)} is not on the PATH")


needs_mlx = needs("mlx")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
needs_kernels = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="the CPU kernels need Linux and gcc"
)
needs_tldr = pytest.mark.skipif(not TLDR.exists(), reason="the TL;DR data set is absent")
BACKENDS = [pytest.param("mlx", marks=needs_mlx), "torch"]
# For processes whose framework is not the point: MLX imports in a fraction of torch's time.
LIGHT_BACKEND = "mlx" if importlib.util.find_spec("mlx") else "torch"


def fleets(*names):
    return [pytest.param(name, marks=[needs_mlx] if "mlx" in name else []) for name in names]
