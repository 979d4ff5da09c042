"""mx.distributed and torch.distributed when something goes wrong."""

import os
import signal

import pytest

from tests.support import needs_mlx, needs_posix
from tests.support.jobs import finish, said
from tests.support.runs import all_gone

pytestmark = needs_posix
communicators = pytest.mark.parametrize(
    "communicator", [pytest.param("mlx", marks=needs_mlx), "torch"]
)

# The last rank does this inside the communicator's third call, while the others wait for it.
IN_THE_THIRD_CALL = """
communicator, calls = group._operations.communicator.communicator, []
reduce = communicator.all_reduce

def faulty(*arguments):
    calls.append(1)
    if len(calls) == 3 and group.rank == group.size - 1:
        time.sleep(0.3)
        print("now", flush=True)
        {}
    return reduce(*arguments)

communicator.all_reduce = faulty
say([[float(group.all_reduce(np.full(1 << 18, i, "f")).mean()) for i in range(5)], group.transport])
"""


@pytest.mark.sampled
@communicators
@pytest.mark.parametrize("fault", ["communicator.abort()", "time.sleep(4)"], ids=["cut", "stuck"])
def test_after_the_communicator_fails_the_call_is_redone_over_sockets(jobs, communicator, fault):
    script = IN_THE_THIRD_CALL.format(fault).replace("1 << 18", "1000")
    result = jobs.run(
        script, f"--local {communicator},{communicator} --transport {communicator} --timeout 3"
    )
    assert said(result) == [[[0, 2, 4, 6, 8], "socket"]] * 2
    assert "The job goes on over sockets" in result.err


@pytest.mark.sampled
@communicators
@pytest.mark.parametrize(("how", "words"), [("SIGKILL", "died"), ("SIGSTOP", "nothing for 5 s")])
def test_every_survivor_is_freed_and_names_the_lost_rank(jobs, communicator, how, words):
    ranks = jobs.by_hand(
        IN_THE_THIRD_CALL.format(f"os.kill(os.getpid(), signal.{how})"),
        [[]] * 3,
        MLXCLUSTER_TRANSPORT=communicator,
        MLXCLUSTER_TIMEOUT=5,
    )
    for result in finish(ranks[:2]):
        assert result.code == 1
        assert "PeerLost: rank 2 (" in result.err
        assert words in result.err


@communicators
def test_ctrl_c_frees_a_rank_that_is_blocked_in_the_communicator(jobs, communicator):
    script = jobs.script(IN_THE_THIRD_CALL.format("os.kill(os.getpid(), signal.SIGSTOP)"))
    job = jobs.mlxcluster(f"run {script} --local 2 --transport {communicator} --timeout 500")
    children = job.wait_for("now").process.children()
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish(9).fails(130)  # Sooner than the launcher would kill rank 0.
    assert all_gone(children)


@needs_mlx
def test_an_communicator_is_refused_for_a_mixed_fleet(jobs):
    result = jobs.run("", "--local mlx,torch --transport mlx")
    assert "--transport mlx does not suit rank 1" in result.fails(2).err


@needs_mlx
def test_the_ring_closes_though_a_rank_is_slow_to_hand_its_port_to_mlx(jobs):
    dawdling = """
from mlxcluster.collectives import Group
gather = Group.gather_json

def slowly(group, value):
    found = gather(group, value)
    time.sleep(0.2 * (group.rank == 0))
    return found

Group.gather_json = slowly
group = mlxcluster.init()
"""
    script = jobs.script("say(group.transport)", init=dawdling)
    result = jobs.mlxcluster(f"run {script} --local mlx,mlx --transport mlx --timeout 20").finish()
    assert said(result) == ["mx.distributed (ring)"] * 2


@needs_mlx
def test_a_rank_ends_whose_neighbour_never_joins_the_ring(jobs):
    deserting = """
if os.environ["RANK"] == "1":
    from mlxcluster.backends.mlx.communicator import MlxCommunicator
    MlxCommunicator.start = lambda *_: (time.sleep(0.5), os._exit(1))
group = mlxcluster.init()
"""
    variables = {"MLXCLUSTER_BACKEND": "mlx", "MLXCLUSTER_TRANSPORT": "mlx"}
    ranks = jobs.by_hand("", [[]] * 2, init=deserting, MLXCLUSTER_TIMEOUT=3, **variables)
    result = ranks[0].finish()
    assert result.code == -signal.SIGKILL
    assert "mx.distributed (ring) got no call on rank 0 in 8 s, so the rank is killed" in result.err


@needs_mlx
def test_a_collective_leaves_the_default_device_to_the_main_thread(jobs):
    script = """
import mlx.core as mx
communicator, seen = group._operations.communicator.communicator, [mx.default_device()]
reduce = communicator.all_reduce
communicator.all_reduce = lambda *given: seen.append(mx.default_device()) or reduce(*given)
del mx.stream, mx.set_default_device  # Without a GPU, their effect would not show.
say([group.all_reduce(mx.ones(4)).tolist(), seen == 2 * seen[:1], group.transport])
"""
    result = jobs.run(script, "--local mlx,mlx --transport mlx")
    assert said(result) == [[[2] * 4, True, "mx.distributed (ring)"]] * 2


def test_the_store_answers_nccls_monitor_without_waiting():
    from mlxcluster.backends.torch.communicator import _store, dist

    published = {"/theirs": b"2"}
    store = _store(published.__setitem__, published.__getitem__)
    through_cpp = dist.PrefixStore("", store)
    assert not through_cpp.check(["exception_dump"])
    through_cpp.set("ours", "1")
    assert through_cpp.get("theirs") == b"2"
    assert through_cpp.check(["ours", "theirs"])
