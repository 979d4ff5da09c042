"""Starting a script's ranks from inside the script."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from mlxcluster.cluster.launch.interrupts import stop_on_signals
from mlxcluster.cluster.launch.rank_env import OURS, TORCHRUN, read_rank_env
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.supervisor import ExitReport, ProcessTree, run_local
from mlxcluster.cluster.placement import MAX_LOCAL_RANKS
from mlxcluster.cluster.program import DEFAULTS, current, run_program, script_timeouts
from mlxcluster.errors import ClusterError, Misuse


def launch(main: Callable[[], object], num_nodes: int = 1, num_gpus: int = 1) -> None:
    """Call `main()` on `num_gpus` ranks of this machine, which need not have GPUs.

    With several nodes, run the script on each, with NODE_RANK, MASTER_ADDR and MASTER_PORT set.
    A process that a launcher has already made a rank just calls `main()`.
    """
    if num_nodes < 1 or not 0 <= num_gpus <= MAX_LOCAL_RANKS:
        raise Misuse(f"Cannot launch {num_gpus} ranks on each of {num_nodes} nodes.")
    rank_env = read_rank_env()
    if (
        rank_env.size > 1
        or rank_env.launcher in (OURS, TORCHRUN)
        or num_nodes * max(num_gpus, 1) == 1
    ):
        main()
        return
    node = os.environ.get("NODE_RANK", "") if num_nodes > 1 else "0"
    if not node.isdecimal() or int(node) >= num_nodes:
        raise Misuse(
            f"With {num_nodes} nodes, run this on each with NODE_RANK (0 to {num_nodes - 1}), "
            "MASTER_ADDR and MASTER_PORT set. Or use: mlxcluster run --hostfile FILE"
        )
    try:
        pickle.dumps(main)  # Checks that a child process can import it by name.
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Misuse(f"launch needs a function at the top level of a file: {error}") from None

    def start(spec: LaunchSpec) -> ProcessTree:
        return ProcessTree(process := _Spawned(main, spec), process.pid)

    run_local(["torch"] * max(num_gpus, 1), start, script_timeouts(), int(node), num_nodes)


class _Spawned:
    def __init__(self, main: Callable[[], object], spec: LaunchSpec) -> None:
        self._process: Any = multiprocessing.get_context("spawn").Process(
            target=_rank, args=[main, DEFAULTS]
        )
        before = dict(os.environ)
        try:  # A spawned process takes its environment from this one's.
            os.environ.update(spec.environment())
            self._process.start()
            self.pid = self._process.pid or 0
        finally:
            os.environ.clear()
            os.environ.update(before)

    def poll(self) -> int | None:
        return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.join()


def _rank(main: Callable[[], object], defaults: dict[str, Any]) -> None:
    spec = LaunchSpec.take()
    assert spec
    stop_on_signals(spec)
    try:
        run_program(main, read_rank_env(), defaults)
        if group := current():  # A spawned process runs no exit handlers.
            group.close()
    except (ClusterError, KeyboardInterrupt) as error:
        (report := ExitReport.of(error)).publish(spec)
        sys.exit(report.exit_code)
