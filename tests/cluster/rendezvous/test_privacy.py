"""By default no tensor crosses a network in the clear, and no communicator listens on one.

SLURM's turn is in test_slurm.py.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.transport import interfaces
from tests.support import needs_mlx, needs_program
from tests.support.jobs import MLXCLUSTER, TOKEN, finish, said
from tests.support.matrices import long_matrix
from tests.support.runs import light_run
from tests.support.sshd import start_sshd
from tests.support.wiretap import EXCHANGE, MARKER, Wiretap

SCRIPT = f"{EXCHANGE}say(group.transport)"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MLX_LAUNCH = [Path(sys.executable).with_name("mlx.launch"), "--python", sys.executable]
MLX_LAUNCH += ["--env", f"MLXCLUSTER_TOKEN={TOKEN}"]
RING = "mx.distributed (ring)"
ON_MLX = {"MLXCLUSTER_BACKEND": "mlx"}


@pytest.fixture
def hosts(lab):
    lab.switch(pair := lab.hosts(2))
    return pair


@pytest.fixture
def tap(jobs, hosts):
    return Wiretap(jobs, hosts[0], "eth0")


@pytest.fixture
def ssh(jobs, hosts, monkeypatch):
    """Puts an `ssh` that reaches both hosts first on the PATH."""
    names = "Host 10.1.0.1\n  Port 2201\nHost 10.1.0.2\n  Port 2202\n"
    command = start_sshd(jobs, {hosts[0]: 2201, hosts[1]: 2202}, names)
    Path("bin").mkdir()
    Path("bin/ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    Path("bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")


def add_thunderbolt(lab, hosts, addresses=("10.9.0.1/30", "10.9.0.2/30")):
    """Slowing the Ethernet down makes the ranks choose the cable."""
    lab.cable(*hosts, ["thunderbolt0"] * 2, addresses)
    for host in hosts:
        host.run("tc qdisc add dev eth0 root tbf rate 20mbit burst 16kb latency 50ms")


def by_hand(jobs, hosts, **env):
    return finish(jobs.by_hand(SCRIPT, [host.prefix for host in hosts], "10.1.0.1", **env))


def mlx_launch(jobs, hosts, *addresses):
    ranks = [{"ssh": f"10.1.0.{address[-1]}", "ips": [address]} for address in addresses]
    Path("hosts.json").write_text(json.dumps(ranks))
    command = [*MLX_LAUNCH, "--hostfile", "hosts.json", jobs.script(SCRIPT)]
    return jobs.start([*hosts[0].prefix, *command]).finish()


@pytest.mark.parametrize(
    ("env", "transport", "is_in_the_clear"),
    [
        ({}, "socket", False),
        ({"MLXCLUSTER_ENCRYPT": 0}, "socket", True),
        pytest.param(
            {"MLXCLUSTER_TRANSPORT": "torch"}, "torch.distributed (gloo)", True, marks=long_matrix
        ),
        pytest.param({"MLXCLUSTER_TRANSPORT": "mlx"}, RING, True, marks=needs_mlx),
    ],
    ids=["default", "no-encrypt", "gloo", "ring"],
)
def test_by_hand_the_marker_shows_only_if_asked(jobs, hosts, tap, env, transport, is_in_the_clear):
    """Those that ask are the control for the tests below: the recording does catch a leak."""
    assert said(*by_hand(jobs, hosts, **env)) == [transport] * 2
    assert tap.saw_the_marker() == is_in_the_clear


def test_under_torchrun_which_says_once_how_to_get_the_communicator(jobs, hosts, tap):
    flags = ["--nnodes=2", "--master-addr=10.1.0.1", "--local-addr=10.1.0.1", jobs.script(SCRIPT)]
    results = finish(
        [
            jobs.start(
                [*host.prefix, *TORCHRUN, f"--node-rank={i}", *flags], MLXCLUSTER_TOKEN=TOKEN
            )
            for i, host in enumerate(hosts)
        ]
    )
    assert not tap.saw_the_marker()
    assert said(*results) == ["socket"] * 2
    assert [r.err.count("On a private network, --transport torch") for r in results] == [1, 0]


@needs_mlx
def test_under_mlx_launch_which_says_so_too(jobs, hosts, ssh, tap):
    result = mlx_launch(jobs, hosts, "10.1.0.1", "10.1.0.2")
    assert not tap.saw_the_marker()
    assert said(result) == ["socket"] * 2
    assert (result.out + result.err).count("On a private network, --transport mlx") == 1


@needs_program("mpirun")
def test_under_mpirun(jobs, hosts, ssh, tap):
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-H", "10.1.0.1,10.1.0.2"]
    command = [*mpirun, "-x", "MLXCLUSTER_TOKEN", sys.executable, jobs.script(SCRIPT)]
    result = jobs.start([*hosts[0].prefix, *command], MLXCLUSTER_TOKEN=TOKEN).finish()
    assert said(result) == ["socket"] * 2 and not tap.saw_the_marker()


def test_over_ssh(jobs, hosts, ssh, tap):
    Path("hosts").write_text("10.1.0.1\n10.1.0.2\n")
    command = [*MLXCLUSTER, "run", jobs.script(SCRIPT), "--hostfile", "hosts"]
    result = jobs.start([*hosts[0].prefix, *command]).finish()
    assert said(result) == ["socket"] * 2 and not tap.saw_the_marker()


def test_with_a_node_that_joins(jobs, on):
    """The script holds the marker too, and is sent."""
    tap = Wiretap(jobs, on.hosts[0], "eth0")
    Path("job").mkdir()
    lines = [f"run {jobs.script(SCRIPT, 'job/script.py')} -n 2", "join"]
    results = finish([on(i, line, MLXCLUSTER_CODE="green teapot") for i, line in enumerate(lines)])
    assert said(*results) == ["socket"] * 2 and not tap.saw_the_marker()


@needs_mlx
@pytest.mark.parametrize(("network", "transport"), [("10.9.0", RING), ("10.1.0", "socket")])
def test_mlx_launch_brings_its_ring_if_its_hostfile_names_the_cable(
    jobs, lab, hosts, ssh, tap, network, transport
):
    add_thunderbolt(lab, hosts)
    assert said(mlx_launch(jobs, hosts, f"{network}.1", f"{network}.2")) == [transport] * 2
    assert MARKER not in tap.packets()


@needs_mlx
def test_thunderbolt_is_no_cable_where_the_system_would_send_by_ethernet(jobs, lab, hosts, tap):
    """As it may where several interfaces have link-local addresses. One direction is enough."""
    add_thunderbolt(lab, hosts)
    hosts[1].run("ip route add 10.9.0.1 via 10.1.0.1")
    hosts[1].run("ip route add 10.9.0.1 dev thunderbolt0 table 7")
    hosts[1].run("ip rule add from 10.9.0.2 table 7")
    assert said(*by_hand(jobs, hosts, **ON_MLX)) == ["socket"] * 2
    assert MARKER not in tap.packets()


def test_a_thunderbolt_bridge_for_ethernet_is_ethernet(monkeypatch):
    labels = ["Thunderbolt 1", "Thunderbolt Bridge", "Thunderbolt Ethernet Placement 1"]
    monkeypatch.setattr(interfaces, "_mac_ports", lambda: dict(zip("abc", labels, strict=True)))
    assert [interfaces.kind_of(name) for name in "abc"] == ["Thunderbolt"] * 2 + ["Ethernet"]


ADDRESSES = """
import psutil
group.barrier()
sockets = [c for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN" or c.raddr]
say([group.transport, sorted({c.laddr.ip.removeprefix("::ffff:") for c in sockets})])
"""


def test_on_one_machine_torchrun_brings_gloo_with_ports_on_loopback_alone(jobs, hosts):
    """Though the machine is on a network, and the variable that gloo reads names that."""
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", jobs.script(ADDRESSES)]
    job = jobs.start([*hosts[0].prefix, *TORCHRUN, *flags], GLOO_SOCKET_IFNAME="eth0")
    assert said(job.finish()) == [["torch.distributed (gloo)", ["127.0.0.1"]]] * 2
    assert "because torchrun started the job on one machine" in job.finish().err


@needs_mlx
def test_on_one_machine_mlx_is_not_taken_if_its_launcher_names_an_outer_address(jobs, hosts):
    ranks = [{"ssh": "127.0.0.1", "ips": ["10.1.0.1"]}] * 2
    Path("hosts.json").write_text(json.dumps(ranks))
    command = [*MLX_LAUNCH, "--hostfile", "hosts.json", jobs.script(ADDRESSES)]
    result = jobs.start([*hosts[0].prefix, *command]).finish()
    assert said(result) == [["socket", ["127.0.0.1"]]] * 2


@pytest.mark.parametrize(
    ("run", "variables", "flags", "transport", "encrypt"),
    [
        ("--encrypt", {}, "", "auto", True),
        ("--encrypt", {"ENCRYPT": "0"}, "", "auto", True),
        ("--encrypt", {}, "--no-encrypt", "auto", False),
        ("--no-encrypt", {}, "", "auto", None),
        ("--transport socket", {"TRANSPORT": "auto"}, "", "socket", None),
        ("--transport torch", {}, "", "auto", None),
        ("--transport torch", {"TRANSPORT": "torch"}, "", "torch", None),
        ("", {"TRANSPORT": "torch"}, "", "auto", None),
        ("", {"ENCRYPT": "0"}, "", "auto", None),
        ("", {"ENCRYPT": "1"}, "", "auto", True),
        ("", {"TRANSPORT": "socket"}, "--transport torch", "torch", None),
    ],
)
def test_only_a_flag_makes_a_resume_less_protected_than_its_run(
    cli, monkeypatch, run, variables, flags, transport, encrypt
):
    cli.command(f"train {light_run()} --steps 1 --backend torch {run}").ok()
    for name, value in variables.items():
        monkeypatch.setenv(f"MLXCLUSTER_{name}", value)
    settings = parse_train_arguments(["-r", "run", *flags.split()]).settings
    assert (settings.transport, settings.encrypt) == (transport, encrypt)


@needs_mlx
def test_a_run_that_was_to_encrypt_resumes_so_over_thunderbolt(jobs, lab, cli):
    """Where MLX would otherwise carry the tensors. Its second resume still knows."""
    cli.command(f"train {light_run()} --steps 1 --backend mlx --encrypt").ok()
    cli.resume("run --steps 2").ok()
    lab.cable(*(hosts := lab.hosts(2)), ["thunderbolt0"] * 2, ("10.9.0.1/30", "10.9.0.2/30"))
    tap = Wiretap(jobs, hosts[0], "thunderbolt0")
    env = {"MASTER_ADDR": "10.9.0.1", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    env |= {"MLXCLUSTER_TOKEN": TOKEN, "MLXCLUSTER_ENCRYPT": 0}
    resume = [*MLXCLUSTER, "train", "-r", "run", "--steps", 3]
    ranks = [jobs.start([*host.prefix, *resume], RANK=i, **env) for i, host in enumerate(hosts)]
    first, _ = (result.ok() for result in finish(ranks))
    assert "MLXCLUSTER_ENCRYPT is ignored" in first.err and "mx.distributed" not in first.err
    packets = tap.packets()
    assert b'"encrypt": true' in packets and b'"encrypt": false' not in packets
