"""TCP connections and socket options."""

import contextlib
import socket
import struct
import sys

from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.interfaces import needs_scope, uses_airdrop

# A round trip below this is over a cable, or within one machine.
NEAR_US = 1000
_MIN_RTT = struct.Struct("=148xI")  # In Linux's struct tcp_info.
_SO_RECV_ANYIF = 0x1104  # In macOS's sys/socket.h.


def call(host: str, port: int, timeout_s: float, source: str | None = None) -> socket.socket:
    """A link-local `host` names its interface, as in fe80::1%en0. Raises OSError."""
    if "%" not in host:
        return socket.create_connection((host, port), timeout_s, (source, 0) if source else None)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(socket.socket(family))
        open_to_airdrop(sock)
        sock.settimeout(timeout_s)
        sock.connect(address)
        on_error.pop_all()
    return sock


def open_to_airdrop(sock: socket.socket) -> None:
    """Without this, macOS drops whatever comes by that radio."""
    if uses_airdrop():
        sock.setsockopt(socket.SOL_SOCKET, _SO_RECV_ANYIF, 1)


def far_address(sock: socket.socket) -> str:
    """The other end's address, with its scope if it is link-local."""
    host, _, *rest = sock.getpeername()
    if needs_scope(host):
        return f"{host}%{rest[-1]}"
    return str(plain_address(host))


def source_address(host: str) -> str | None:
    """This machine's address on the route that it would take to `host`. No packet is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))
        return sock.getsockname()[0]
    return None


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
