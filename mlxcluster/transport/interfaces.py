"""This machine's network interfaces, and what kind of link each is."""

import functools
import ipaddress
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

THUNDERBOLT, AIRDROP = "Thunderbolt", "AirDrop"
_KINDS = {
    # A Mac's "Thunderbolt Ethernet" is an adapter, and leads to a network like any other.
    THUNDERBOLT: r"thunderbolt(?!.*ethernet)",
    AIRDROP: r"awdl",
    "Wi-Fi": r"wl|wi-?fi|airport|wireless",
    "virtual": r"docker|br-|virbr|vmnet|vbox|veth|l4tbr|bridge1\d\d|cni|flannel|anpi|llw",
    "VPN": r"u?tun|tap|wg|tailscale|zt|ppp|ipsec",
}
_UNREAL = ("virtual", "VPN")


class Interface(NamedTuple):
    """One address of an interface."""

    name: str
    address: str
    prefix: int
    kind: str

    @property
    def is_scoped(self) -> bool:
        return needs_scope(self.address)

    def is_beside(self, address: str) -> bool:
        network = ipaddress.ip_network(f"{self.address}/{self.prefix}", strict=False)
        return ipaddress.ip_address(address) in network


def interfaces() -> list[Interface]:
    """Those by which another machine might reach this one, IPv4 first."""
    skipped = _UNREAL if uses_airdrop() else (*_UNREAL, AIRDROP)
    return [face for face in _every_address() if not (face.is_scoped and face.kind in skipped)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def needs_scope(host: str) -> bool:
    """Whether it is an IPv6 link-local address, which means nothing without an interface."""
    return host.lower().startswith("fe80:") and "%" not in host


def with_scopes(host: str, mine: Sequence[Interface]) -> list[str]:
    """The ways to call it: for a link-local address, one by each of this machine's links."""
    if not needs_scope(host):
        return [host]
    return list(dict.fromkeys(f"{host}%{face.name}" for face in mine if face.is_scoped))


@functools.cache
def uses_airdrop() -> bool:
    """By default only on a Mac that is on no network, since the radio slows its Wi-Fi down."""
    is_mac, asked = sys.platform == "darwin", os.environ.get("MLXCLUSTER_AWDL")
    if not is_mac or asked in ("0", "1"):
        return is_mac and asked == "1"
    return all(face.is_scoped or face.kind in _UNREAL for face in _every_address())


def _every_address() -> list[Interface]:
    stats, found = psutil.net_if_stats(), []
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries if name in stats and stats[name].isup else ():
                if entry.family != family:
                    continue
                address = ipaddress.ip_address(entry.address.partition("%")[0])
                # Loopback on a Mac has a link-local address too. Windows names no scopes.
                is_own = address.is_loopback or (name == "lo0" and address.is_link_local)
                if not (is_own or needs_scope(entry.address)):
                    mask = int(ipaddress.ip_address(entry.netmask)) if entry.netmask else 2**64 - 1
                    prefix = min(mask.bit_count(), address.max_prefixlen)
                    found.append(Interface(name, str(address), prefix, kind_of(name)))
    return found


def kind_of(name: str) -> str:
    if Path("/sys/class/net", name, "wireless").exists():
        return "Wi-Fi"
    label = _mac_ports().get(name, name).lower()
    return next((kind for kind, start in _KINDS.items() if re.match(start, label)), "Ethernet")


def rdma_devices() -> list[str]:
    """macOS names the RDMA device of the Thunderbolt port en2 `rdma_en2`."""
    return re.findall(r"\brdma_\w+", output_of("ibv_devices")) if sys.platform == "darwin" else []


def parse_hardware_ports(listing: str) -> dict[str, str]:
    """Labels by device, from the output of `networksetup -listallhardwareports`."""
    return {dev: label for label, dev in re.findall(r"Port: (.+)\nDevice: (\S+)", listing)}


def output_of(*command: str) -> str:
    """Nothing, if the program is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode("utf-8", "replace")


@functools.cache
def _mac_ports() -> dict[str, str]:
    listing = output_of("networksetup", "-listallhardwareports") if sys.platform == "darwin" else ""
    return parse_hardware_ports(listing)
