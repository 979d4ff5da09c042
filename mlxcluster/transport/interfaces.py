"""This machine's network interfaces, and what kind of link each is."""

import functools
import ipaddress
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

THUNDERBOLT = "Thunderbolt"
_KINDS = {
    THUNDERBOLT: r"thunderbolt",
    "Wi-Fi": r"wl|wi-?fi|airport|wireless",
    "virtual": r"docker|br-|virbr|vmnet|vbox|vethernet|l4tbr|bridge1\d\d|cni|flannel",
    "VPN": r"u?tun|tap|wg|tailscale|zt|ppp|ipsec",
}


class Interface(NamedTuple):
    """One address of an interface."""

    name: str
    address: str
    prefix: int
    kind: str

    def is_beside(self, address: str) -> bool:
        network = ipaddress.ip_network(f"{self.address}/{self.prefix}", strict=False)
        return ipaddress.ip_address(address) in network


def interfaces() -> list[Interface]:
    """Those by which another machine might reach this one, IPv4 first."""
    stats, found = psutil.net_if_stats(), []
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries if name in stats and stats[name].isup else ():
                if entry.family != family:
                    continue
                address = ipaddress.ip_address(entry.address.partition("%")[0])
                # An IPv6 link-local address means nothing without the caller's own scope.
                if not (address.is_loopback or (address.version == 6 and address.is_link_local)):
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
