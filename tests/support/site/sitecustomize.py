"""Makes the processes that tests start quicker to start and end.

transformers imports each optional package that it finds, which takes seconds, so some are hidden
from it. An MLX process that has not loaded torch runs as on a Mac, which has none. pytest's own
process sees them all.
"""

import atexit
import functools
import gc
import importlib.machinery
import importlib.util
import itertools
import json
import os
import sys

_find_spec = importlib.util.find_spec
# A command may load its tokenizer before its framework.
_flags = dict(itertools.pairwise(sys.orig_argv))
_spec = json.loads(os.environ.get("MLXCLUSTER_LAUNCH_SPEC", "{}"))
_backend = _spec.get("entry") or _flags.get("--backend", "")
# The report's children run TRL, which needs accelerate.
_UNUSED = ("scipy",) if _flags.get("-m") == "mlxcluster.doctor.child" else ("accelerate", "scipy")


def find_spec(name, package=None):
    is_on_mlx = _backend.startswith("mlx") or "mlx.core" in sys.modules
    is_like_a_mac = is_on_mlx and "torch" not in sys.modules
    is_hidden = name in _UNUSED or (name == "torch" and is_like_a_mac)
    if is_hidden and sys._getframe(1).f_globals["__name__"].startswith("transformers."):
        return None
    return _find_spec(name, package)


importlib.util.find_spec = find_spec


class SharedModelIndex:
    """On import, transformers reads all its models' sources twice to index their names.

    That is 0.6 s a process, so the first process saves the index for the others, in the folder that
    MODEL_INDEX_CACHE names.
    """

    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils" or "MODEL_INDEX_CACHE" not in os.environ:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            index = module.define_import_structure
            module.define_import_structure = functools.partial(self.cached, index)

        spec.loader.exec_module = exec_module
        return spec

    def cached(self, index, path, prefix=None):
        import pickle
        from pathlib import Path

        if Path(str(path).removesuffix("__init__.py")).name != "models":
            return index(path, prefix)
        file = Path(os.environ["MODEL_INDEX_CACHE"], f"{prefix}.pickle")
        if not file.exists():
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(index(path, prefix)))
            draft.replace(file)
        return pickle.loads(file.read_bytes())


sys.meta_path.insert(0, SharedModelIndex())

# Garbage collection during imports and at exit takes a third of a short torch process's time.
gc.set_threshold(500_000, 10, 200)


@atexit.register
def skip_the_last_collection():
    """Not after a communicator, whose destructors could crash the process on a user's machine."""
    if not any(f"mlxcluster.backends.{x}.communicator" in sys.modules for x in ("mlx", "torch")):
        gc.freeze()
