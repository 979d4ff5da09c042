"""Hosts with several networks, odd ones or broken ones between them."""

import time

import pytest

from mlxcluster.cluster.rendezvous.topology import LOCAL_SPEED, order_ring
from mlxcluster.cluster.rendezvous.transports import jaccl_variables
from mlxcluster.transport.interfaces import parse_hardware_ports
from tests.support import needs_mlx, needs_program
from tests.support.jobs import finish, said

REDUCE = "say([group.all_reduce(np.ones(1 << 20, 'f')).mean().item(), group.transport])"


def on(hosts):
    return [host.prefix for host in hosts]


@pytest.mark.parametrize("fast", [0, 1])
def test_the_fastest_shared_network_is_used(jobs, lab, fast):
    hosts = lab.hosts(2)
    for i in range(2):
        addresses = f"10.{i}.0.1/24", f"10.{i}.0.2/24"
        lab.cable(*hosts, [f"eth{i}"] * 2, addresses, None if i == fast else "20mbit")
    body = "group.all_reduce(np.ones(1 << 24, 'f')); say(group.link(1 - group.rank).encrypted)"
    assert said(*finish(jobs.by_hand(body, on(hosts), f"10.{1 - fast}.0.1"))) == [True, True]
    assert hosts[1].bytes_sent(f"eth{fast}") > 64 << 20 > 50 * hosts[1].bytes_sent(f"eth{1 - fast}")


@pytest.mark.parametrize(
    ("backend", "transport"),
    [("torch", "socket"), pytest.param("mlx", "mx.distributed (ring)", marks=needs_mlx)],
)
def test_the_ring_follows_the_cables(jobs, lab, backend, transport):
    """Four hosts on slow Wi-Fi, and Thunderbolt from 0 to 2 to 1 to 3 to 0."""
    hosts = lab.hosts(4)
    lab.switch(hosts, "wlan0", rate="10mbit")
    for i, (a, b) in enumerate([(0, 2), (2, 1), (1, 3), (3, 0)]):
        addresses = f"10.9.{i}.1/30", f"10.9.{i}.2/30"
        lab.cable(hosts[a], hosts[b], ("thunderbolt0", "thunderbolt1"), addresses)
    body = "say([group.all_gather(np.int32([group.rank])).tolist(), group.transport])\n"
    body += "assert group.all_reduce(np.ones(1 << 22, 'f')).mean() == 4"
    results = finish(jobs.by_hand(body, on(hosts), "10.1.0.1", MLXCLUSTER_BACKEND=backend))
    assert said(*results) == [[[0, 1, 2, 3], transport]] * 4
    assert ("because Thunderbolt cables" in results[0].err) == (backend == "mlx")
    assert all(host.bytes_sent("wlan0") < 4 << 20 for host in hosts)


def test_an_address_that_really_connects_is_chosen(jobs, lab):
    """All have Docker's address and one name. Rank 1 has a VPN that leads nowhere, rank 2 has
    only IPv6, and rank 0 finds its own name at 127.0.1.1."""
    *hosts, nowhere = lab.hosts(4)
    lab.switch(hosts)
    for i, host in enumerate(hosts):
        lab.cable(host, nowhere, ("docker0", f"a{i}"), ("172.17.0.1/16", ""))
        lab.cable(host, nowhere, ("tun0", f"b{i}"), (f"100.64.0.{i + 1}/10", ""))
        host.bring_up("eth0", f"fd00::{i + 1}/64")
    hosts[2].run("ip address flush dev eth0 to 10.1.0.0/24")
    masters = ["127.0.1.1", "10.1.0.1", "fd00::1"]
    ranks = jobs.by_hand(REDUCE, on(hosts), each=lambda rank: {"MASTER_ADDR": masters[rank]})
    assert said(*finish(ranks)) == [[3, "socket"]] * 3


@needs_program("nft")
def test_a_pair_connects_the_way_that_works_or_is_named(jobs, lab):
    hosts = lab.hosts(3)
    lab.switch(hosts)
    hosts[1].refuse_calls_from("10.1.0.3")
    assert said(*finish(jobs.by_hand(REDUCE, on(hosts), "10.1.0.1"))) == [[3, "socket"]] * 3
    hosts[2].refuse_calls_from("10.1.0.2")
    for result in finish(jobs.by_hand(REDUCE, on(hosts), "10.1.0.1")):
        assert "10.1.0.2) and rank 2 (" in result.err
        assert "10.1.0.3) cannot reach each other" in result.err


def test_a_cable_that_is_pulled_mid_collective_is_noticed_by_all(jobs, lab):
    hosts = lab.hosts(3)
    switch = lab.switch(hosts)
    body = "print('going', flush=True)\nwhile True: group.all_reduce(np.ones(1 << 20))"
    ranks = jobs.by_hand(body, on(hosts), "10.1.0.1", MLXCLUSTER_TIMEOUT=4)
    ranks[2].wait_for("going")
    time.sleep(0.2)
    switch.run("ip link set port2 down")
    results = [rank.finish(30) for rank in ranks]
    assert all("sent nothing for 4 s during all_reduce" in result.err for result in results)
    assert all("PeerLost: rank 2 (" in result.err for result in results[:2])


def test_heartbeats_get_through_beside_a_tensor_that_takes_longer_than_the_timeout(jobs, lab):
    hosts = lab.hosts(2)
    lab.switch(hosts, rate="6mbit")
    ranks = jobs.by_hand(REDUCE, on(hosts), "10.1.0.1", MLXCLUSTER_TIMEOUT=3)
    assert said(*finish(ranks)) == [[2, "socket"]] * 2


def test_a_message_arrives_though_its_sender_is_done_and_still_spoken_to(jobs, lab):
    hosts = lab.hosts(2)
    lab.switch(hosts, rate="10mbit")
    body = """
        if group.rank == 0:
            group.send(np.ones(1 << 17), 1)
        else:
            for _ in range(5):
                group.send(0, 0)
                time.sleep(0.05)
            say(group.recv(0).sum().item())
    """
    assert said(*finish(jobs.by_hand(body, on(hosts), "10.1.0.1"))) == [1 << 17]


def test_ranks_of_one_machine_sit_together_and_noise_reorders_nothing():
    speeds = [[LOCAL_SPEED if a % 2 == b % 2 else 100 + a + b for b in range(4)] for a in range(4)]
    assert order_ring(speeds) == ([0, 2, 1, 3], True)


def test_jaccl_is_configured_as_mlxs_own_launcher_does():
    def cables(pairs):
        return [[f"rdma_en{b}" if {a, b} in pairs else None for b in range(4)] for a in range(4)]

    ring = [{0, 2}, {2, 1}, {1, 3}, {3, 0}]
    found = jaccl_variables(cables(ring), [0, 2, 1, 3], "10.0.0.1:5")
    assert found["MLX_IBV_DEVICES"][1] == ["rdma_en0", None, "rdma_en1", None]
    assert (found["MLX_JACCL_COORDINATOR"], found["MLX_JACCL_RING"]) == ("10.0.0.1:5", "1")
    assert "MLX_JACCL_RING" not in jaccl_variables(cables([*ring, {0, 1}, {2, 3}]), range(4), "")
    assert jaccl_variables(cables(ring[1:]), [0, 2, 1, 3], "") == {}


def test_a_macs_hardware_ports():
    listing = "\nHardware Port: Wi-Fi\nDevice: en0\nEthernet Address: 0\n\n"
    listing += "Hardware Port: Thunderbolt Bridge\nDevice: bridge0\nEthernet Address: 1\n"
    assert parse_hardware_ports(listing) == {"en0": "Wi-Fi", "bridge0": "Thunderbolt Bridge"}
