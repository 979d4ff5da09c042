import numpy as np
import pytest

from mlxcluster.arrays import NUMPY, arrays_of, load_backend
from mlxcluster.errors import Mismatch
from tests.support import needs_mlx
from tests.support.ranks import on_ranks

SIZES = [1, 2, 3, 5, 7]


def contribution(rank):
    rng = np.random.default_rng(rank)
    return {
        "layers": [rng.normal(size=(5, 3)).astype("float32").T, rng.normal(size=1001)],
        "few": rng.integers(-9, 9, size=2),
        "empty": np.zeros((0, 4), "float32"),
        "scalar": np.array(rank, "float32"),
        "numbers": (rank, rank / 2),
    }


def leaves(nest):
    return [*nest["layers"], nest["few"], nest["empty"], nest["scalar"], *nest["numbers"]]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_all_reduce_equals_numpy_with_the_same_bits_everywhere(size, op):
    def work(group):
        mine = dict(sorted(contribution(group.rank).items(), reverse=group.rank % 2 == 1))
        result = group.all_reduce(mine, op=op)
        np.testing.assert_equal(leaves(mine), leaves(contribution(group.rank)))
        return leaves(result)

    results = on_ranks(size, work)
    for i, parts in enumerate(zip(*(leaves(contribution(r)) for r in range(size)), strict=True)):
        np.testing.assert_allclose(results[0][i], getattr(np, op)(parts, axis=0), atol=1e-5)
        assert type(results[0][i]) is type(parts[0])
        assert len({np.asarray(result[i]).tobytes() for result in results}) == 1


@pytest.mark.parametrize("size", SIZES)
def test_broadcast_from_every_root(size):
    def work(group):
        return [leaves(group.broadcast(contribution(group.rank), root=r)) for r in range(size)]

    for received in on_ranks(size, work):
        np.testing.assert_equal(received, [leaves(contribution(root)) for root in range(size)])


def test_gather_gives_everyone_everything_in_rank_order():
    expected = [{"text": "é" * 100_000 * rank} for rank in range(3)]
    assert on_ranks(3, lambda group: group.gather_json(expected[group.rank])) == [expected] * 3


def test_nobody_passes_a_barrier_early():
    arrived = []

    def work(group):
        if group.rank == 2:
            np.sort(np.random.default_rng(0).normal(size=2_000_000))
        arrived.append(group.rank)
        group.barrier()
        return len(arrived)

    assert on_ranks(3, work) == [3, 3, 3]


@needs_mlx
def test_three_frameworks_add_bfloat16_in_float32():
    backends = [load_backend("mlx", "cpu"), load_backend("torch", "cpu"), NUMPY]

    def work(group):
        xp = backends[group.rank]
        total = group.all_reduce(xp.asarray(np.roll([256, 1, 1], group.rank).astype("bfloat16")))
        return arrays_of(total).name, xp.dtype(total), xp.to_host(total).tolist()

    # In bfloat16, 256 + 1 + 1 is 256.
    assert on_ranks(3, work) == [(xp.name, "bfloat16", [258] * 3) for xp in backends]


@pytest.mark.parametrize("size", [2, 4])
def test_the_ring_sends_the_least_possible_and_outgrows_socket_buffers(size):
    def work(group):
        return group.all_reduce(np.ones(8 << 20, "float32")).min(), group.bytes_sent

    for least, sent in on_ranks(size, work):
        assert least == size
        assert sent == pytest.approx(2 * (size - 1) / size * (32 << 20), rel=1e-4)


@pytest.mark.parametrize(
    ("odd_call", "both"),
    [
        (lambda group: group.barrier(), ["all_reduce", "barrier"]),
        (lambda group: group.all_reduce({"w": np.zeros((3, 2))}), ["[2, 3]", "[3, 2]"]),
        (lambda group: group.all_reduce({"w": np.zeros((2, 3), "int64")}), ["float64", "int64"]),
        (lambda group: group.all_reduce({"v": np.zeros((2, 3))}), ["array w", "none"]),
        (lambda group: group.all_reduce({"w": np.zeros((2, 3))}, op="max"), ["sum", "max"]),
    ],
)
def test_a_mismatch_is_an_error_on_every_rank_that_shows_both_sides(odd_call, both):
    def work(group):
        return odd_call(group) if group.rank == 2 else group.all_reduce({"w": np.zeros((2, 3))})

    for error in on_ranks(3, work, raises=True):
        assert all(phrase in str(error) for phrase in [*both, "rank 0", "rank 2"]), error


def test_ranks_with_other_data_are_refused_with_both_values():
    errors = on_ranks(2, lambda group: group.agree({"the data": "ab"[group.rank]}), raises=True)
    for error in errors:
        assert isinstance(error, Mismatch)
        assert "differ in the data" in str(error)
        assert "has a" in str(error)
        assert "has b" in str(error)
