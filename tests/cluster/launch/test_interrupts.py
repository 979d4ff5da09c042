import subprocess
import sys

from tests.support import needs_posix

SCRIPT = """
import signal, time
from mlxcluster.cluster.launch.interrupts import stop_on_signals

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

stop_on_signals(None)
try:
    Finalized()
    time.sleep(10)
except KeyboardInterrupt:
    print("stopped")
"""


@needs_posix
def test_ctrl_c_that_lands_in_a_finalizer_is_not_lost():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert (done.stdout, done.stderr) == ("stopped\n", "")
