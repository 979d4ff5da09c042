"""One script under other people's launchers, all of them the real programs."""

import shutil
import stat
import sys
from pathlib import Path

import pytest

from mlxcluster.cluster import keys
from mlxcluster.cluster.launch.rank_env import first_slurm_host
from mlxcluster.errors import InputError
from tests.support import LIGHT_BACKEND, ROOT, needs_mlx, needs_posix, needs_program
from tests.support.jobs import MLXCLUSTER, finish, said
from tests.support.runs import column, light_run, steps

SUM = 'say([group.all_reduce(np.float32([group.rank + 1])).item(), group.transport.split(" ")[0]])'
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


@needs_posix
def test_encrypting_rules_out_torchruns_communicator_on_one_machine_too(jobs):
    result = jobs.start([*TORCHRUN, jobs.script(SUM)], MLXCLUSTER_ENCRYPT=1).finish()
    assert said(result) == [[3, "socket"]] * 2
    assert "Tensors travel" not in result.err


@needs_mlx
def test_mlx_launch_brings_its_ring(jobs, lab):
    [host] = lab.hosts(1)  # It takes fixed ports.
    launcher = [Path(sys.executable).with_name("mlx.launch"), "-n", 3, "--python", sys.executable]
    result = jobs.start([*host.prefix, *launcher, jobs.script(SUM)]).finish()
    assert said(result) == [[6, "mx.distributed"]] * 3


@needs_program("mpirun")
def test_two_jobs_under_mpirun_at_once_do_not_mix(jobs, lab):
    [host] = lab.hosts(1)
    script = jobs.script(SUM)
    both = [jobs.start([*host.prefix, *MPIRUN, sys.executable, script]) for _ in range(2)]
    assert [said(result) for result in finish(both)] == [[[3, "socket"]] * 2] * 2


@needs_program("mpirun")
def test_train_under_mpirun_equals_one_process(jobs, lab, cli):
    [host] = lab.hosts(1)
    cli.command(f"train {light_run()} --steps 3 --backend {LIGHT_BACKEND} --out alone").ok()
    again = ["train", "--config", "alone/config.yaml", "--backend", LIGHT_BACKEND, "--out", "mpi"]
    jobs.start([*host.prefix, *MPIRUN, *MLXCLUSTER, *again]).finish().ok()
    assert column(steps("mpi"), "world_size") == [2, 2, 2]
    expected = column(steps("alone"), "grad_norm")
    assert column(steps("mpi"), "grad_norm") == pytest.approx(expected, rel=1e-3)


def test_by_hand_with_a_token_and_with_the_key_in_a_shared_home(jobs):
    assert said(*finish(jobs.by_hand(SUM, [[]] * 2))) == [[3, "socket"]] * 2
    assert not Path("home").exists()
    assert said(*finish(jobs.by_hand(SUM, [[]] * 3, MLXCLUSTER_TOKEN=""))) == [[6, "socket"]] * 3
    assert sys.platform == "win32" or stat.S_IMODE(Path("home/key.json").stat().st_mode) == 0o600


def test_a_ranks_own_child_is_not_a_rank(jobs):
    body = """
        import subprocess
        child = [sys.executable, "-c", "import mlxcluster; print(mlxcluster.init().size)"]
        say(int(subprocess.check_output(child)))
    """
    assert said(*finish(jobs.by_hand(body, [[]] * 2))) == [1, 1]


def test_with_neither_both_ranks_say_how_to_set_one(jobs):
    ranks = jobs.by_hand(
        SUM, [[]] * 2, each=lambda rank: {"MLXCLUSTER_HOME": f"home-{rank}", "MLXCLUSTER_TOKEN": ""}
    )
    for result in finish(ranks):
        assert result.code == 1
        assert "Set MLXCLUSTER_TOKEN" in result.err


def test_a_failure_by_hand_reaches_the_others_though_nobody_closed_the_group(jobs):
    results = finish(jobs.by_hand("1 / 0 if group.rank else group.barrier()", [[]] * 2))
    assert "rank 1 (" in results[0].err
    assert "failed: division by zero" in results[0].err


def test_a_key_of_format_1_opens_and_a_newer_or_damaged_one_is_named(jobs):
    shutil.copytree(ROOT / "tests/fixtures/key-1", "home")
    assert keys.shared_secret() == (bytes(range(32)), False)
    for text, message in [('{"format": 2}', "newer mlxcluster"), ("{", "key.json is damaged")]:
        Path("home/key.json").write_text(text)
        with pytest.raises(InputError, match=message):
            keys.shared_secret()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],login", "gpu07"), ("r[1,3]n[2-4]x", "r1n2x")],
)
def test_slurms_node_lists(nodes, first):
    assert first_slurm_host(nodes) == first
