import re

import pytest

from mlxcluster.arrays import load_backend
from mlxcluster.doctor.compute import _training_error
from tests.support import needs_kernels
from tests.support.jobs import MLXCLUSTER, TOKEN, finish


def test_the_self_test_passes_here(cli):
    out = cli.command("doctor --self-test --device cpu").ok().out
    assert re.search(r"torch +\S+ on cpu", out)
    for phrase in ("GFLOP/s", "float32 is right", "bfloat16 is right", "Thunderbolt", "RDMA"):
        assert phrase in out


@needs_kernels
def test_it_tells_whether_the_kernels_build(cli, jobs):
    assert re.search(r"kernels +built for this CPU", cli.command("doctor --device cpu").ok().out)
    out = jobs.start([*MLXCLUSTER, "doctor", "--device=cpu"], CC="false").finish().ok().out
    assert re.search(r"kernels +not built.*\s+Fix: `false` cannot compile", out)


def test_a_device_that_multiplies_coarsely_fails_the_training_check():
    class Coarse(type(load_backend("torch", "cpu"))):
        def asarray(self, host):
            return super().asarray(host).bfloat16().float()

    assert _training_error(Coarse("cpu")) > 1e-4


def test_each_problem_comes_with_its_fix(jobs, lab):
    hosts = lab.hosts(1)
    lab.switch(hosts, "wlan0")
    job = jobs.start(
        [*hosts[0].prefix, *MLXCLUSTER, "doctor", "--device=tpu"], MLXCLUSTER_TOKEN="abc"
    )
    out = job.finish().fails(1, "checks above failed").out
    assert "wlan0 (Wi-Fi): 10.1.0.1/24" in out
    for fix in ("torch cannot use the device", "Ethernet or Thunderbolt is", "Make it longer"):
        assert f"Fix: {fix}" in out


def test_bench_finds_the_rate_of_a_shaped_link(jobs, lab):
    hosts = lab.hosts(2)
    lab.switch(hosts, rate="20mbit")
    env = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "10.1.0.1",
        "MASTER_PORT": 1234,
        "MLXCLUSTER_TOKEN": TOKEN,
    }
    ranks = [
        jobs.start([*host.prefix, *MLXCLUSTER, "bench", "--seconds=0.3"], RANK=rank, **env)
        for rank, host in enumerate(hosts)
    ]
    out = finish(ranks)[0].ok().out
    [rate] = re.findall(r"0 - 1 +Ethernet \(eth0, 10.1.0.1\) +yes +\S+ ms +(\d+) Mbit/s", out)
    assert int(rate) == pytest.approx(20, rel=0.5)
    assert "All-reduce by socket" in out
