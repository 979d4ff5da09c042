import threading
import time

import numpy as np
import pytest

import mlxcluster
from mlxcluster.arrays import NUMPY, attach
from mlxcluster.collectives import Group
from mlxcluster.collectives.team import Team
from mlxcluster.transport import mailbox, shared_memory
from tests.collectives.suite import CHECKS
from tests.support import BACKENDS, ROOT, needs_mlx, needs_posix
from tests.support.matrices import by_default_only
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("size", by_default_only(range(1, 6), range(1, 8)))
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_the_suite_in_every_world(check, size, monkeypatch, tmp_path):
    """Worlds of 3 and 4 are encrypted, and those of 5 and 6 find no shared memory."""
    if size in (5, 6):
        monkeypatch.setattr(shared_memory, "FOLDER", tmp_path / "absent")
    on_ranks(size, check, encrypt=size in (3, 4))


@pytest.mark.parametrize("ring", [(0, 2, 1, 3), (0, 3, 1, 4, 2)])
def test_the_suite_on_a_ring_of_cables_in_another_order(ring):
    def work(group):
        group._team.ring, group._team.even_links = ring, False
        for check in CHECKS:
            check(group)

    on_ranks(len(ring), work)


@pytest.mark.parametrize(
    ("fleet", "transport", "by"),
    [
        pytest.param("mlx,torch,mlx", "auto", "socket", marks=needs_mlx),
        pytest.param("mlx,mlx,mlx", "mlx", "mx.distributed (ring)", marks=needs_mlx),
        ("torch,torch,torch", "torch", "torch.distributed (gloo)"),
    ],
)
def test_the_suite_on_each_transport(jobs, fleet, transport, by):
    script = ROOT / "tests/collectives/suite.py"
    job = jobs.mlxcluster(f"run {script} --local {fleet} --device cpu --transport {transport}")
    assert job.finish(400).ok().out.count(f"passed {len(CHECKS)} checks by {by}") == 3


def traffic(size, call):
    """What each rank sends."""

    def work(group):
        before = group.bytes_sent
        group.barrier()
        call(group)
        group.barrier()
        return group.bytes_sent - before

    return on_ranks(size, work)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    ("call", "share"),
    [
        (lambda group, x: group.all_reduce(x), 2),
        (lambda group, x: group.all_reduce(x, wire="bf16"), 1),
        (lambda group, x: group.all_reduce(x.astype("float16")), 1),
        (lambda group, x: group.reduce_scatter(x), 1),
    ],
)
def test_no_more_is_sent_than_must_be_though_it_outgrows_socket_buffers(size, call, share):
    x = np.ones(9 << 20, "float32")
    least = share * (size - 1) / size * x.nbytes
    assert traffic(size, lambda group: call(group, x)) == pytest.approx([least] * size, rel=1e-3)


@needs_posix
@pytest.mark.parametrize("size", [2, 3])
def test_an_encrypted_sum_is_right_in_records_of_every_size(size):
    def work(group):
        for elements in (300_001, 1_600_001, 3_000_001):
            x = np.arange(elements, dtype="int32")
            assert np.array_equal(group.all_reduce(x + group.rank), size * x + sum(range(size)))

    on_ranks(size, work, encrypt=True)


def test_ranks_of_one_machine_share_memory_that_has_no_name(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)

    def work(group):
        return type(group.link(1 - group.rank)), group.all_reduce(np.ones(1 << 20)).mean()

    assert on_ranks(2, work) == [(shared_memory.SharedLink, 2)] * 2
    assert list(tmp_path.iterdir()) == []


def test_a_results_memory_is_used_again_only_when_nothing_views_it():
    def work(group):
        kept = group.all_reduce(np.ones(1 << 19))[5:7]
        for _ in range(3):
            group.all_reduce(np.zeros(1 << 19))
        return kept.tolist()

    assert on_ranks(2, work) == [[2, 2]] * 2


def test_small_arrays_are_fused():
    tensors = {str(i): np.ones(64, "float32") for i in range(2000)}
    [sent, _] = traffic(2, lambda group: group.all_reduce(tensors))
    assert sent - 2000 * 256 < 200  # A frame for each would add 16 bytes for each.


def test_a_multicast_to_six_leaves_its_sender_three_times():
    x = np.ones(1 << 20, "uint8")
    sent = traffic(
        7, lambda group: group.recv(0) if group.rank else group.multicast(x, range(1, 7))
    )
    copies = [round(size / x.nbytes) for size in sent]
    assert (copies[0], sum(copies)) == (3, 6)


def test_a_multicast_arrives_though_its_sender_and_relays_leave_at_once():
    def work(group):
        if group.rank == 0:
            return group.multicast(np.arange(3_000_000), range(1, 7))
        return int(group.recv(0)[-1])

    assert on_ranks(7, work)[1:] == [2_999_999] * 6


def test_both_send_more_than_the_buffers_hold_before_either_receives(monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_UNCLAIMED_BYTES", 1 << 20)

    def work(group):
        for _ in range(3):
            group.send(np.full(20 << 20, group.rank, "uint8"), 1 - group.rank)
        group.recv(1 - group.rank), group.recv(1 - group.rank)
        return group.recv(1 - group.rank).mean()

    assert on_ranks(2, work) == [1, 0]


def test_a_message_overtakes_a_collective_that_cannot_go_on():
    def work(group):
        if group.rank == 1:
            group.send(group.recv(0) + 1, 0)
            group.recv(0)
            return group.all_reduce(np.ones(1 << 22))[0]
        handle = group.all_reduce(np.ones(1 << 22), async_op=True)
        group.send(1, 1)
        assert group.recv(1) == 2
        with pytest.raises(TimeoutError):
            handle.wait(timeout=0.05)
        group.send(0, 1)
        return handle.wait()[0]

    assert on_ranks(2, work) == [2, 2]


def test_a_recv_that_times_out_names_the_rank_and_loses_nothing():
    def work(group):
        if group.rank == 0:
            with pytest.raises(mlxcluster.ClusterError, match=r"rank 1 \(.* within 0.1 s"):
                group.recv(1, timeout=0.1)
        group.barrier()
        return group.send(5, 0) if group.rank else group.recv(1, timeout=20)

    assert on_ranks(2, work)[0] == 5


def test_nobody_passes_a_barrier_early():
    arrived = []

    def work(group):
        time.sleep(0.2 * (group.rank == 2))
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert on_ranks(3, work) == [3, 3, 3]


@pytest.mark.parametrize("elements", [3, 300_000])
@pytest.mark.parametrize(("dtype", "big"), [("bfloat16", 256), ("float16", 2048)])
def test_half_precision_is_added_in_float32(elements, dtype, big):
    def work(group):  # In that dtype, big + 1 + 1 is big.
        return group.all_reduce(np.resize(np.roll([big, 1, 1], group.rank), elements).astype(dtype))

    assert {float(x) for total in on_ranks(3, work) for x in np.unique(total)} == {big + 2}


@pytest.mark.parametrize("backend", ["numpy", *BACKENDS])
@pytest.mark.parametrize("size", [1, 2])
def test_a_result_shares_no_memory_with_the_input(backend, size):
    xp = NUMPY if backend == "numpy" else attach(backend, "cpu")

    def work(group):
        for x in (xp.zeros([5]), xp.zeros([400_000])):
            for call in (group.all_reduce, group.broadcast, group.all_gather, group.reduce_scatter):
                assert not np.shares_memory(xp.to_host(call(x)), xp.to_host(x))

    on_ranks(size, work)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda group: group.all_reduce({"a": ["text"]}), "a.0 is a str"),
        (lambda group: group.all_reduce({"grad": None}), "grad is a NoneType"),
        (lambda group: group.all_reduce(np.ones(2, complex)), "an array of complex128"),
        (lambda group: group.all_reduce(1, op="prod"), "sum, mean, max, min"),
        (lambda group: group.all_reduce(1.0, wire="int8"), "bf16"),
        (lambda group: group.average_gradients(1.0, weight=-1), "0 or more"),
        (lambda group: group.broadcast(1, root=3), "no rank 3 in a group of 1"),
        (lambda group: group.reduce_scatter(1.0), "is a scalar"),
        (lambda group: group.all_to_all([1, 2]), "one item for each"),
        (lambda group: group.recv(0), "has not sent itself"),
        (lambda group: group.close() or group.barrier(), "closed"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, phrase):
    with pytest.raises(mlxcluster.ClusterError, match=phrase):
        call(Group(Team()))


def test_ranks_with_other_data_are_refused_with_both_values():
    errors = on_ranks(2, lambda group: group.agree({"the data": "ab"[group.rank]}), raises=True)
    for error in errors:
        assert isinstance(error, mlxcluster.Mismatch)
        assert all(phrase in str(error) for phrase in ("differ in the data", "has a", "has b"))


def test_a_closed_group_leaves_no_thread_behind():
    before = set(threading.enumerate())
    on_ranks(3, lambda group: group.all_reduce(1, async_op=True).wait())
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive(), thread
