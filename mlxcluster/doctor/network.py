"""The interfaces, Thunderbolt and RDMA, and the secret. Nothing here sends a packet."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mlxcluster.cluster import keys
from mlxcluster.doctor import Finding
from mlxcluster.transport.interfaces import THUNDERBOLT, interfaces, output_of, rdma_devices


def check_network() -> Iterator[Finding]:
    found = [face for face in interfaces() if not face.is_scoped]  # Even idle ports have those.
    for name, kind in dict.fromkeys((face.name, face.kind) for face in found):
        addresses = ", ".join(f"{x.address}/{x.prefix}" for x in found if x.name == name)
        yield Finding("network", f"{name} ({kind}): {addresses}")
    kinds = {face.kind for face in found} - {"virtual"}
    if not kinds:
        yield Finding("network", "none is up", "For more than --local, connect a cable or Wi-Fi.")
    elif kinds <= {"Wi-Fi", "VPN"}:
        yield Finding("network", "no cable", "Ethernet or Thunderbolt is many times faster.")
    yield _thunderbolt(THUNDERBOLT in kinds)
    yield _rdma()
    yield _secret()


def _thunderbolt(has_address: bool) -> Finding:
    if has_address:
        return Finding(THUNDERBOLT, "up, with an address")
    if sys.platform == "darwin":
        peer = (
            "Domain UUID"
            in output_of("system_profiler", "SPThunderboltDataType").partition("Device connected")[
                2
            ]
        )
        fix = "In System Settings > Network, turn on Thunderbolt Bridge, on both Macs."
    else:
        peer = any(Path("/sys/bus/thunderbolt/devices").glob("*-*.*"))  # A host's services.
        fix = "Run `modprobe thunderbolt-net`, and give thunderbolt0 an address."
    if peer:
        return Finding(THUNDERBOLT, "a computer is plugged in, but the link has no address", fix)
    return Finding(THUNDERBOLT, "no other computer is plugged in")


def _rdma() -> Finding:
    if sys.platform != "darwin":
        return Finding("RDMA", "only used on macOS, by MLX's JACCL")
    if devices := rdma_devices():
        return Finding("RDMA", ", ".join(devices))
    how = "With Thunderbolt 5 and macOS 26.2, run `rdma_ctl enable` in Recovery's Terminal."
    return Finding("RDMA", "off", how if output_of("rdma_ctl", "status") else "")


def _secret() -> Finding:
    if token := os.environ.get("MLXCLUSTER_TOKEN", "").strip():
        short = len(token) < keys.SHORT_TOKEN
        return Finding("secret", "MLXCLUSTER_TOKEN", "Make it longer: openssl rand -hex 16" * short)
    if not (path := keys.home() / "key.json").exists():
        return Finding("secret", f"none yet; {path} is made when it is needed")
    is_open = sys.platform != "win32" and bool(path.stat().st_mode & 0o077)
    return Finding("secret", str(path), f"Others can read it. Run: chmod 600 {path}" * is_open)
