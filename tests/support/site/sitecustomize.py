"""Makes the processes that tests start quicker to start and end.

transformers imports each optional package that it finds, which takes seconds, so some are hidden
from it. A process that has loaded MLX and not torch runs as on a Mac, which has no torch. pytest's
own process sees them all.
"""

import atexit
import gc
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

# Garbage collection during imports and at exit takes a third of a short torch process's time.
gc.set_threshold(20_000, 10, 200)


@atexit.register
def skip_the_last_collection():
    """Not after a communicator, whose destructors could crash the process on a user's machine."""
    if not any(f"mlxcluster.backends.{x}.communicator" in sys.modules for x in ("mlx", "torch")):
        gc.freeze()
