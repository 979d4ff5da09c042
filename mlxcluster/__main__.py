"""`python -m mlxcluster`, which is also how the launcher starts each rank."""

import sys
from pathlib import Path

# `-m` puts the working folder first, where a user's `evaluation.py` would shadow ours.
if sys.path and Path(sys.path[0]) == Path.cwd() != Path(__file__).parent.parent:
    del sys.path[0]

from mlxcluster.cli.main import main

sys.exit(main())
