"""Hosts as network namespaces, which reach nothing but each other."""

import contextlib
import itertools
import os
import shlex
import subprocess

import pytest

from tests.support.jobs import until

_numbers = itertools.count()


def shell(command):
    return subprocess.run(shlex.split(command), check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self):
        self.name = f"mlxcluster-test-{os.getpid()}-{next(_numbers)}"
        self.prefix = ["ip", "netns", "exec", self.name]

    def run(self, command):
        return shell(f"{shlex.join(self.prefix)} {command}")

    def bring_up(self, device, *addresses, rate=None):
        self.run(f"ip link set {device} addrgenmode none")  # It has only these addresses.
        for address in addresses:
            self.run(f"ip address add {address} dev {device}" + " nodad" * (":" in address))
        self.run(f"ip link set {device} up")
        if rate:
            self.run(f"tc qdisc add dev {device} root tbf rate {rate} burst 16kb latency 50ms")

    def await_carrier(self, device):
        """The kernel may take a second to report it, and until then a rank skips the link."""
        until(lambda: "state UP" in self.run(f"ip link show {device}"))

    def bytes_sent(self, device):
        return int(self.run(f"cat /sys/class/net/{device}/statistics/tx_bytes"))

    def refuse_calls_from(self, address):
        rule = f"ip saddr {address} tcp flags & (syn|ack) == syn drop"
        self.run(
            f"nft 'table ip t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'"
        )


class Lab(contextlib.ExitStack):
    def hosts(self, count):
        hosts = [Host() for _ in range(count)]
        for host in hosts:
            try:
                shell(f"ip netns add {host.name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need Linux, root and iproute2")
            self.callback(shell, f"ip netns delete {host.name}")
            host.bring_up("lo")
        return hosts

    def cable(self, a, b, devices, addresses, rate=None):
        shell(f"ip link add {devices[0]} netns {a.name} type veth peer {devices[1]} netns {b.name}")
        for host, device, address in zip((a, b), devices, addresses, strict=True):
            host.bring_up(device, *address.split(), rate=rate)
        for host, device in zip((a, b), devices, strict=True):
            host.await_carrier(device)

    def switch(self, hosts, device="eth0", network="10.1.0", rate=None):
        """Host i gets the address `network`.(i + 1)."""
        [switch] = self.hosts(1)
        switch.run("ip link add hub type bridge")
        switch.bring_up("hub")
        for i, host in enumerate(hosts):
            self.cable(host, switch, (device, f"port{i}"), (f"{network}.{i + 1}/24", ""), rate)
            switch.run(f"ip link set port{i} master hub")
        return switch
