"""`mlxcluster run`, and `init()` in a script that runs alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, needs_mlx, needs_posix
from tests.support.jobs import said
from tests.support.runs import all_gone


def test_alone_a_script_is_a_group_of_one_that_loads_no_framework_and_opens_no_port(jobs):
    script = jobs.script("""
        import psutil
        say([group.size, group.all_reduce(2), {"torch", "mlx"} & set(sys.modules) == set()])
        say(psutil.Process().net_connections() == [] and mlxcluster.init() is group)
    """)
    assert said(jobs.start([sys.executable, script]).finish()) == [[1, 2, True], True]


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, mlxcluster; print({'numpy', 'torch', 'mlx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"


def test_a_users_thread_count_holds_for_torch_too(jobs, monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS")
    body = "import torch\nsay(torch.get_num_threads())"
    assert said(jobs.run(body, "--local torch", OMP_NUM_THREADS=1).ok()) == [1]


def test_output_is_labelled_and_the_script_gets_its_arguments_and_neighbours(jobs):
    Path("code").mkdir()
    Path("code/neighbour.py").write_text("NAME = 'é'", encoding="utf-8")
    body = """
        import neighbour
        print("a", end="")
        group.barrier()
        print(sys.argv[1:], neighbour.NAME == "é")
        print("10%\\r100%", file=sys.stderr)
        mlxcluster.report(step=3, loss=np.float32(0.123456))
    """
    script = jobs.script(body, "code/main.py")
    result = jobs.mlxcluster(f"run {script} --lr 3 --local 2 -- --local x").finish().ok()
    lines = ["a['--lr', '3', '--local', 'x'] True", "step 3  loss 0.1235"]
    assert sorted(result.out.splitlines()) == [f"[{r}] {line}" for r in (0, 1) for line in lines]
    assert sorted(result.err.splitlines()) == ["[0] 100%", "[1] 100%"]


@needs_mlx
def test_each_rank_has_its_entrys_backend(jobs):
    body = (
        "group.send(np.ones(1), 1 - group.rank); say(type(group.recv(1 - group.rank)).__module__)"
    )
    assert said(jobs.run(body, "--local mlx,torch:cpu")) == ["mlx.core", "torch"]


@pytest.mark.parametrize("others", ["group.barrier()", "time.sleep(600)"])
def test_an_exception_stops_all_and_only_its_traceback_is_shown(jobs, others):
    body = f"""
        def load(row):
            raise KeyError(row)
        load("row 7") if group.rank == 1 else {others}
    """
    result = jobs.run(body, "--local 3")
    assert result.code == 1
    assert result.err.startswith("error: rank 1 (")
    assert result.err.count("Traceback") == 1
    assert result.err.split("\n")[2].strip().endswith('script.py", line 12, in <module>')
    assert result.err.endswith("KeyError: 'row 7'\n")


@needs_posix
def test_a_script_behaves_as_it_does_under_python(jobs):
    body = """
        import atexit, multiprocessing, pickle, threading

        class State:
            pass

        def later():
            time.sleep(0.3)
            say([group.all_reduce(1), len(pickle.dumps(State())) > 0])

        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
        worker.start()
        time.sleep(0.2)
        worker.terminate()
        worker.join()
        os.chdir("/")
        assert worker.exitcode == -15 and os.path.exists(__file__)
        threading.Thread(target=later).start()
        flag = "--device"
    """
    result = jobs.run(body, "--local 2 --device cpu")
    assert said(result) == [[2, True]] * 2
    assert result.err == "--device went to mlxcluster. To give it to script.py, put it after --.\n"


def test_what_a_rank_started_ends_with_a_failed_job(jobs):
    body = """
        import subprocess
        if group.rank:
            print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
        group.barrier()
        time.sleep(99 if group.rank else 1.5) or 1 / 0
    """
    pid = int(jobs.run(body, "--local 2").out.split()[-1])
    assert not psutil.pid_exists(pid) or all_gone([psutil.Process(pid)])


def test_a_rank_that_ends_without_joining_is_named_at_once(jobs):
    init = "if os.environ['MLXCLUSTER_LOCAL_RANK'] == '0': mlxcluster.init()"
    job = jobs.mlxcluster(f"run {jobs.script('', init=init)} --local 2")
    job.finish(60).fails(1, "rank 1 (", "ended without joining")


def test_an_exit_code_is_passed_on(jobs):
    jobs.run("sys.exit(7) if group.rank else group.barrier()", "--local 2").fails(7, "rank 1 (")


def test_the_others_may_go_on_after_rank_0_is_done_and_a_script_may_join_again(jobs):
    body = """
        group.close()
        with mlxcluster.init() as group:
            total = group.all_reduce(1)
        time.sleep(group.rank)
        say(total)
    """
    assert said(jobs.run(body, "--local 2")) == [2, 2]


@needs_posix
@pytest.mark.parametrize("wait", ["group.barrier()", "group.recv(1)"])
def test_ctrl_c_ends_blocked_ranks_promptly(jobs, wait):
    script = jobs.script(f"print('waiting'); time.sleep(600) if group.rank else {wait}")
    job = jobs.mlxcluster(f"run {script} --local 2").wait_for("waiting", 2)
    children = job.process.children()
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish(9).fails(130)
    assert all_gone(children)


@pytest.mark.parametrize(
    ("line", "env", "message"),
    [
        ("run absent.py --local 2", {}, "There is no script absent.py"),
        ("run --local 2", {}, "Name the script"),
        ("run script.py --local 2 --hostfile h", {}, "exclude each other"),
        ("run script.py --hostfile absent", {}, "Cannot read --hostfile absent"),
        ("run script.py", {"MLXCLUSTER_ENCRYPT": "maybe"}, "MLXCLUSTER_ENCRYPT must be true or"),
        ("run script.py", {"RANK": 0}, "WORLD_SIZE is not set"),
        ("run script.py", {"RANK": 2, "WORLD_SIZE": 1}, "rank 2 of 1"),
        ("run script.py", {"RANK": 0, "WORLD_SIZE": 2}, "Set MASTER_ADDR"),
        ("run script.py", {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost"}, "MASTER_PORT"),
        ("bench", {}, "One rank has no links"),
    ],
)
def test_bad_usage(jobs, line, env, message):
    jobs.script("")
    jobs.mlxcluster(line, **env).finish().fails(2, message)
