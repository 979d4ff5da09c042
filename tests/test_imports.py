"""The pass on Python 3.10 runs few tests, so this one loads the rest of the source there."""

import importlib
import sys

import pytest

from tests.support import ROOT


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="the other tests import it all")
@pytest.mark.parametrize("package", ["mlxcluster", "applications", "evaluation", "torch_compat"])
def test_every_module_imports_unless_it_needs_mlx(package):
    for path in sorted((ROOT / package).rglob("[!_]*.py")):
        try:
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        except ModuleNotFoundError as error:
            assert error.name in ("mlx", "mlx_lm")
