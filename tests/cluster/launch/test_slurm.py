"""A SLURM cluster of two nodes, each a namespace."""

import os
import socket
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, needs_program
from tests.support.jobs import said, until
from tests.support.runs import Result
from tests.support.wiretap import EXCHANGE, Wiretap

pytestmark = needs_program("munged", "slurmctld", "slurmd", "srun", "sbatch", "unshare")

CONFIG = """\
ClusterName=test
SlurmctldHost={hostname}(10.1.0.1)
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=node1 NodeAddr=10.1.0.1 CPUs=2
NodeName=node2 NodeAddr=10.1.0.2 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def nodes(lab):
    lab.switch(hosts := lab.hosts(2))
    return hosts


@pytest.fixture
def slurm(jobs, nodes, monkeypatch):
    """Runs a command on the first node."""
    folder = Path.cwd()
    Path("slurm.conf").write_text(
        CONFIG.format(folder=folder, hostname=socket.gethostname().split(".")[0])
    )
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    Path("hosts").write_text("127.0.0.1 localhost\n10.1.0.1 node1\n10.1.0.2 node2\n")
    Path("munge.key").write_bytes(os.urandom(64))
    Path("munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    munge = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
    jobs.start(["munged", "--foreground", "--force", f"--key-file={folder}/munge.key", *munge])
    until(Path("munge.socket").exists)

    def on(node, *command):  # `ip netns exec` gives the command mounts of its own.
        own_names = ["sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "sh"]
        return jobs.start([*node.prefix, *own_names, *command])

    on(nodes[0], "slurmctld", "-D", "-c")
    for i, node in enumerate(nodes, 1):
        Path(f"node{i}").mkdir()
        on(node, "slurmd", "-D", "-N", f"node{i}")
    until(lambda: "2 idle\n" in on(nodes[0], "sinfo", "-h", "-o", "%D %t").finish().out, 60)
    return lambda *command: on(nodes[0], *command).finish()


def test_srun_and_the_sbatch_example(jobs, nodes, slurm):
    script = jobs.script(
        EXCHANGE + "say([group.all_reduce(group.rank), group.link(group.rank ^ 1).encrypted])"
    )
    assert said(slurm("srun", "-N1", "-n2", sys.executable, script)) == [[1, False]] * 2

    example = ROOT / "scripts/examples/train.sbatch"
    tap = Wiretap(jobs, nodes[0], "eth0")
    slurm("sbatch", "--wait", "--output=batch.out", example, "run", script).ok()
    assert not tap.saw_the_marker()
    assert said(Result(0, Path("batch.out").read_text(), "")) == [[1, True]] * 2
