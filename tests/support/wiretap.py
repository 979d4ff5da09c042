"""Recording all that crosses a link between the tests' own hosts, to look for a tensor in it."""

import sys
from pathlib import Path

MARKER = b"for ranks only! "
REPEATS = 1 << 13
# For a rank's script: the marker travels in a broadcast, a gather, a sum and a message.
EXCHANGE = f"""
marked = np.frombuffer({MARKER!r} * {REPEATS}, np.int32).copy()
mine = marked if group.rank == 0 else np.zeros_like(marked)
assert (group.broadcast(mine) == marked).all() and (group.all_reduce(mine) == marked).all()
assert (group.all_gather(mine)[: marked.size] == marked).all()
group.send(marked, 1) if group.rank == 0 else group.rank == 1 and group.recv(0)
"""
_RECORD = """
import signal, socket, struct, sys
EVERY_PROTOCOL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 27)
tap.bind((sys.argv[1], EVERY_PROTOCOL))
tap.settimeout(0.1)
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
print("recording", flush=True)
with open(sys.argv[2], "wb") as file:
    while True:
        try:
            file.write(tap.recv(1 << 18))
        except TimeoutError:
            if stopping:
                break
_, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
assert not dropped
"""


class Wiretap:
    def __init__(self, jobs, host, device):
        self._file = Path(f"{host.name}-{device}.packets")
        command = [*host.prefix, sys.executable, "-c", _RECORD, device, self._file]
        self._job = jobs.start(command).wait_for("recording")

    def packets(self):
        """This ends the recording."""
        self._job.process.terminate()
        self._job.finish().ok()
        return self._file.read_bytes()

    def saw_the_marker(self):
        """On a link that the tensors did cross."""
        packets = self.packets()
        assert len(packets) > 3 * len(MARKER) * REPEATS
        return MARKER in packets
