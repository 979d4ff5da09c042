"""Hides optional packages from transformers, in the processes that tests start.

transformers imports each one that it finds, which takes seconds. So a process that has loaded MLX
and not torch runs as on a Mac, which has no torch. pytest's own process has all of them.
"""

import importlib.util
import sys

_find_spec = importlib.util.find_spec


def find_spec(name, package=None):
    is_on_mlx = "mlx.core" in sys.modules and "torch" not in sys.modules
    is_hidden = name in ("accelerate", "scipy") or (name == "torch" and is_on_mlx)
    if is_hidden and sys._getframe(1).f_globals["__name__"].startswith("transformers."):
        return None
    return _find_spec(name, package)


importlib.util.find_spec = find_spec
