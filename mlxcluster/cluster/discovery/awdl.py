"""Finding other Macs by the AirDrop radio (AWDL), which needs no network.

NOT YET RUN: this is written from Apple's dns_sd.h. Only the system's Bonjour can wake the radio,
and it stays on while a request is open. What it finds is an IPv6 link-local address, and from
there on pairing and the job are as on any link.
"""

import contextlib
import ctypes
import select
import socket
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_uint16, c_uint32, c_void_p
from typing import Any

from zeroconf import ServiceInfo

# Differs from zeroconf's service name, which announces the same node on the other interfaces.
SERVICE = b"_mlxcluster-p2p._tcp"
MAX_REQUESTS = 128
_ADD, _IPV6, _ANY_INTERFACE = 0x2, 0x2, 0
_PEER_TO_PEER = 0x20000 | 0x100000  # kDNSServiceFlagsIncludeP2P and IncludeAWDL.
# What each function's replies hold, between their error code and their context.
_REPLIES: dict[str, list[Any]] = {
    "Browse": [c_char_p, c_char_p, c_char_p],
    "Resolve": [c_char_p, c_char_p, c_uint16, c_uint16, c_void_p],
    "GetAddrInfo": [c_char_p, c_void_p, c_uint32],
}


class Radio:
    """For one thread, which calls `announce` or `listen` again and again. Both raise OSError."""

    def __init__(self) -> None:
        self._system = ctypes.CDLL("/usr/lib/libSystem.B.dylib")
        # By function and node: the request, and its callback, which must be kept alive with it.
        self._requests: dict[tuple[str, bytes], tuple[c_void_p, Any]] = {}
        self._announced = b""
        self._records: dict[bytes, tuple[int, bytes]] = {}
        self._addresses: dict[bytes, bytes] = {}

    def announce(self, node: str, info: ServiceInfo) -> None:
        name, text = node.encode(), (c_uint16(len(info.text)), info.text)
        if not (registered := self._requests.get(("Register", name))):
            port = c_uint16(socket.htons(info.port or 0))
            self._ask("Register", name, _ANY_INTERFACE, [name, SERVICE, None, None, port, *text])
        elif info.text != self._announced:
            _check(self._system.DNSServiceUpdateRecord(registered[0], None, 0, *text, 0))
        self._announced = info.text

    def listen(self, service: str) -> dict[str, ServiceInfo]:
        """The nodes in range, named as they would be under zeroconf's `service`."""
        self._ask("Browse", b"", _ANY_INTERFACE, [SERVICE, None], self._on_node)
        for _ in range(MAX_REQUESTS):  # One at a time, since a reply may end other requests.
            refs = {self._system.DNSServiceRefSockFD(x): x for x, _ in self._requests.values()}
            if not (ready := select.select(list(refs), [], [], 0)[0]):
                break
            _check(self._system.DNSServiceProcessResult(refs[ready[0]]))
        return {
            (name := f"{node.decode()}.{service}"): ServiceInfo(
                service, name, port, properties=text, addresses=[self._addresses[node]]
            )
            for node, (port, text) in self._records.items()
            if node in self._addresses
        }

    def close(self) -> None:
        for key in list(self._requests):
            self._end(*key)

    def _on_node(self, flags: int, index: int, node: bytes, kind: bytes, domain: bytes) -> None:
        def on_record(_flags: int, _: int, *record: Any) -> None:
            _full_name, host, port, size, text = record
            self._records[node] = socket.ntohs(port), ctypes.string_at(text, size)
            self._ask("GetAddrInfo", node, index, [_IPV6, host], on_address)

        def on_address(flags: int, _: int, _host: bytes, sockaddr: int, _ttl: int) -> None:
            if flags & _ADD:
                self._addresses[node] = ctypes.string_at(sockaddr + 8, 16)

        if not (node.isalnum() and socket.if_indextoname(index).startswith("awdl")):
            return
        if flags & _ADD:
            self._ask("Resolve", node, index, [node, kind, domain], on_record)
        else:
            self._records.pop(node, None)
            self._addresses.pop(node, None)
            self._end("Resolve", node)
            self._end("GetAddrInfo", node)

    def _ask(
        self,
        function: str,
        node: bytes,
        index: int,
        arguments: list[Any],
        on_reply: Callable[..., None] | None = None,
    ) -> None:
        def reply(_: int, flags: int, index: int, error: int, *rest: Any) -> None:
            with contextlib.suppress(OSError):  # Nothing can be raised through C.
                if on_reply and not error:
                    on_reply(flags, index, *rest[:-1])

        if (function, node) in self._requests or len(self._requests) >= MAX_REQUESTS:
            return
        types = [c_void_p, c_uint32, c_uint32, c_int32, *_REPLIES.get(function, ()), c_void_p]
        ref, callback = c_void_p(), CFUNCTYPE(None, *types)(reply) if on_reply else None
        start = getattr(self._system, f"DNSService{function}")
        _check(start(ctypes.byref(ref), _PEER_TO_PEER, index, *arguments, callback, None))
        self._requests[function, node] = ref, callback

    def _end(self, function: str, node: bytes) -> None:
        if request := self._requests.pop((function, node), None):
            self._system.DNSServiceRefDeallocate(request[0])


def _check(error: int) -> None:
    if error:
        raise OSError(f"the system's Bonjour gave error {error}")
