"""Hosts whose only addresses are IPv6 link-local ones, as over AirDrop's radio or a bare cable."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.cluster.elastic.test_elastic import CODE, counting, undisturbed
from tests.support.jobs import finish, said


@pytest.fixture
def bare(on, lab):
    """Each host has its own name for the shared link, and a second link that leads nowhere."""
    [nowhere] = lab.hosts(1)
    for i, host in enumerate(on.hosts):
        lab.cable(host, nowhere, ("en0", f"end{i}"), (f"fe80::d:{i + 1}/64", ""))
        host.run("ip address flush dev eth0")
        host.run("ip link set eth0 down")
        host.run(f"ip link set eth0 name en{i + 1}")
        host.bring_up(f"en{i + 1}", f"fe80::{i + 1}/64")
        host.await_carrier(f"en{i + 1}")
    return on


def test_nodes_pair_work_and_outlive_the_first(bare, jobs):
    Path("code").mkdir()
    wait = f"os.path.exists({str(Path('enough').resolve())!r}) or time.sleep(0.2)"
    script = jobs.script(counting(wait, steps=300), "code/main.py")
    first = bare(0, f"start {script} -n 3", **CODE).wait_for("Without multicast")
    [shown] = re.findall(r"'\[fe80::1\]:\d+'", first.output()[1])
    scoped = shown.replace("]", "%en3]")
    others = [bare(1, f"join {shown}", **CODE), bare(2, f"join {scoped}", **CODE)]
    for node in others:
        node.wait_for("with 3 ranks")
    os.killpg(first.process.pid, signal.SIGKILL)
    others[0].wait_for("with 2 ranks")
    Path("enough").touch()
    assert said(*finish(others)) == [[undisturbed(300), [3, 2]]] * 2


def test_ranks_started_by_hand_form_an_encrypted_group(bare, jobs):
    body = """
        total = group.all_reduce(np.ones(1 << 20, "f")).mean().item()
        say([total, group.link((group.rank + 1) % 3).encrypted])
    """
    ranks = jobs.by_hand(body, [host.prefix for host in bare.hosts], "fe80::1")
    assert said(*finish(ranks)) == [[3, True]] * 3


def test_link_local_addresses_are_the_last_resort(jobs, lab):
    """On the second cable, one side has IPv4 alone and the other has both kinds."""
    hosts = lab.hosts(2)
    lab.cable(*hosts, ["eth0"] * 2, ("fe80::1/64", "fe80::2/64"))
    lab.cable(*hosts, ["eth1"] * 2, ("fd00::1/64 10.1.0.1/24", "10.1.0.2/24"))
    body = "say(group.address(1 - group.rank))"
    ranks = jobs.by_hand(body, [host.prefix for host in hosts], "fe80::1%eth0")
    assert said(*finish(ranks)) == ["10.1.0.2", "10.1.0.1"]
