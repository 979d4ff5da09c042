"""`--hostfile`, against OpenSSH servers in namespaces."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from mlxcluster.cluster.launch.hostfile import RemoteHost, read_hostfile
from mlxcluster.errors import InputError
from tests.support import LIGHT_BACKEND
from tests.support.jobs import MLXCLUSTER, said, until
from tests.support.runs import all_gone, column, steps
from tests.support.sshd import start_sshd

CLIENT = """\
Host studio
  HostName 10.2.0.1
  Port 2201
Host jetson
  HostName 10.1.0.2
  Port 2202
  ProxyJump studio
Host gone
  HostName 10.2.0.1
  Port 9
"""


@pytest.fixture
def launcher(jobs, lab):
    """Runs mlxcluster on a machine that reaches `studio`, and `jetson` only through it."""
    launcher, studio, jetson = lab.hosts(3)
    lab.switch([studio, jetson])
    lab.cable(studio, launcher, ("eth1", "eth0"), ("10.2.0.1/24", "10.2.0.2/24"))
    ssh = start_sshd(jobs, {studio: 2201, jetson: 2202}, CLIENT)
    Path("hosts").write_text("studio slots=2\njetson\n")
    return lambda line: jobs.start(
        [*launcher.prefix, *MLXCLUSTER, *line.split()], MLXCLUSTER_SSH=ssh
    )


def test_ranks_start_through_a_jump_host_and_encrypt_between_hosts(jobs, launcher):
    script = jobs.script("""
        others = [rank for rank in range(group.size) if rank != group.rank]
        say([group.all_reduce(1), [group.link(rank).encrypted for rank in others], sys.argv[1:]])
    """)
    result = launcher(f"run {script} --hostfile hosts $(reboot);'").finish()
    encrypted = [[False, True], [False, True], [True, True]]
    assert said(result) == [[3, links, ["$(reboot);'"]] for links in encrypted]
    assert "[2] SAID" in result.out

    Path("hosts.json").write_text(json.dumps([{"ssh": "studio"}, {"ssh": "jetson", "ips": []}]))
    assert (
        said(launcher(f"run {script} --hostfile hosts.json --no-encrypt").finish())
        == [[2, [False], []]] * 2
    )


def test_an_exception_on_another_host_stops_all_and_shows_its_traceback(jobs, launcher):
    script = jobs.script("{}['row'] if group.rank == 2 else time.sleep(600)")
    result = launcher(f"run {script} --hostfile hosts").finish()
    assert (result.code, result.err.count("Traceback")) == (1, 1)
    assert result.err.startswith("error: rank 2 (")
    assert result.err.endswith("KeyError: 'row'\n")


@pytest.mark.parametrize("how", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_no_rank_outlives_the_launcher(jobs, launcher, how):
    script = jobs.script("print('pid', os.getpid()); time.sleep(600)")
    job = launcher(f"run {script} --hostfile hosts").wait_for("pid", 3)
    ranks = [psutil.Process(int(line.split()[-1])) for line in job.output()[0].splitlines()]
    agents = [rank.parent() for rank in ranks]
    os.killpg(job.process.pid, how)
    assert all_gone([*ranks, *agents])


def test_a_host_that_is_not_there_or_lacks_mlxcluster_is_named(jobs, launcher):
    script = jobs.script("")
    launcher(f"run {script} --hostfile hosts --python /bin/false").finish().fails(
        1, "did not start on rank"
    )
    Path("hosts").write_text("studio\ngone\n")
    launcher(f"run {script} --hostfile hosts").finish().fails(1, "SSH cannot reach rank 1 (gone)")


def test_train_over_ssh_saves_on_ctrl_c_and_equals_one_process(launcher, cli):
    cli.train(f"--backend {LIGHT_BACKEND} --out alone").ok()
    Path("hosts").write_text("studio\njetson\n")
    flags = f"--backend {LIGHT_BACKEND} --hostfile hosts --out far --steps 100000"
    job = launcher(f"train --config alone/config.yaml {flags}")
    until(lambda: len(steps("far")) >= 3 or job.process.poll() is not None, 200)
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish().fails(130, "is saved")
    expected = column(steps("alone"), "grad_norm")
    assert column(steps("far"), "grad_norm")[:3] == pytest.approx(expected, rel=1e-3)


def test_a_hostfile_as_people_write_it(tmp_path):
    text = "\ufeff# lab\r\n\r\nme@studio.local  SLOTS = 2 max-slots=4 # M4\r\n"
    text += "\tfd00::2 port=22 backend=Torch\r\n"
    (tmp_path / "hosts").write_bytes(text.encode())
    expected = [
        RemoteHost("me@studio.local"),
        RemoteHost("me@studio.local"),
        RemoteHost("fd00::2", 22, "torch"),
    ]
    assert read_hostfile(tmp_path / "hosts") == expected


def test_mlxs_hostfile(tmp_path):
    hosts = [{"ssh": "a", "ips": ["10.0.0.1"], "rdma": [None, "rdma_en2"]}, {"ssh": "b"}]
    (tmp_path / "h.json").write_text(json.dumps({"envs": ["A=1=2"], "hosts": hosts}))
    first = RemoteHost("a", ips=("10.0.0.1",), rdma=(None, "rdma_en2"), variables={"A": "1=2"})
    assert read_hostfile(tmp_path / "h.json") == [first, RemoteHost("b", variables={"A": "1=2"})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n-oProxyCommand=x", "line 2: .* is not a host name"),
        ("a;b", "not a host name"),
        ("a:2222", "SSH config"),
        ("a slot=2", "Did you mean slots"),
        ("a slots=0", "line 1: slots must be from 1"),
        ("a slots=1000\nb slots=1000", "1 to 1024 ranks"),
        ("# nobody", "1 to 1024 ranks"),
        ('[{"ssh": "a"},]', "not valid JSON"),
        ('[["10.0.0.1:5000"]]', "host 1 must look like"),
        ('[{"ssh": "a", "ips": "10.0.0.1"}]', "list of strings"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(InputError, match=message):
        read_hostfile(tmp_path / "hosts")
