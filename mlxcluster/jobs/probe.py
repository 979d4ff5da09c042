"""`python -m mlxcluster.jobs.probe FRAMEWORK` imports one, and prints what it finds."""

import importlib
import json
import logging
import os
import sys
from typing import Any


def facts(name: str) -> dict[str, Any]:
    if name == "numpy":
        return {"version": importlib.import_module(name).__version__}
    return importlib.import_module(f"mlxcluster.backends.{name}.hardware").inventory()


if __name__ == "__main__":
    logging.disable()  # The last line of stderr counts as the cause of a failure.
    print(f"\n{json.dumps(facts(sys.argv[1]))}", flush=True)
    os._exit(0)  # Unloading torch takes half a second.
