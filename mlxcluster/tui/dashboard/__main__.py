"""The dashboard of the terminal that started a run: `python -m mlxcluster.tui.dashboard ID`."""

import sys

from mlxcluster.cluster.telemetry.registry import RegistryEntry
from mlxcluster.tui.dashboard.app import Dashboard

if __name__ == "__main__":
    entry = RegistryEntry.of(sys.argv[1])
    first = entry.read()
    sys.exit(130 if first and Dashboard(first, entry.read, owns_run=True).run() else 0)
