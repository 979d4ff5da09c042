"""The private queue: a client starts it when there is no other, and it ends when it is idle.

It listens on loopback only, and nobody knows its token, so only this state folder's key opens it.
"""

import contextlib
import secrets
import sys
import time

from mlxcluster.cluster.launch.interrupts import stop_on_signals
from mlxcluster.errors import ClusterError
from mlxcluster.jobs.queue.server import Busy, Server

FIRST_CALL_S, TICK_S = 30.0, 0.1


def main() -> None:
    began = time.monotonic()
    with Server("local", secrets.token_hex(32), None) as server:
        while not server.is_asked_to_stop:
            time.sleep(TICK_S)
            is_expected = not server.has_been_called and time.monotonic() < began + FIRST_CALL_S
            if not is_expected and server.end_if_idle():
                return


if __name__ == "__main__":
    stop_on_signals(None)
    try:
        with contextlib.suppress(Busy, KeyboardInterrupt):
            main()
    except ClusterError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
