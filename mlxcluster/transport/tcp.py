"""What we ask of the system's TCP."""

import contextlib
import socket
import struct
import sys

# A round trip below this is over a cable, or within one machine.
NEAR_US = 1000
_MIN_RTT = struct.Struct("=148xI")  # In Linux's struct tcp_info.


def stop_pacing_if_near(sock: socket.socket) -> None:
    """Where BBR is the default, it spaces packets with timers. That suits Wi-Fi and long paths,
    but on a short one it only costs a tenth of the CPU's time."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError, struct.error):
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
        is_near = _MIN_RTT.unpack(info)[0] < NEAR_US
        if is_near and b"bbr" in sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16):
            try:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
            except OSError:  # Only Reno is open to every user.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
