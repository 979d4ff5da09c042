"""What a `Group` must do on any transport, against NumPy. Every rank runs each check.

A rank can work out every other's input from a seed, and so the right answer. Run as a script,
this does all the checks in a job of real processes.
"""

import functools
import hashlib
import math
import sys

import numpy as np
import pytest

import mlxcluster
from mlxcluster.arrays import NUMPY, arrays_of, attach, pytree

FLOATS = ["float32", "float16", "bfloat16", "float64"]
DTYPES = [*FLOATS, "int8", "uint8", "int16", "int32", "int64", "bool"]
# Each takes another way: in the opening, fused, by halving, or around the ring.
SHAPES = [(), (0,), (1,), (2,), (3, 0, 2), (7, 5), (13, 3, 3), (40_001,), (300_007,), (9, 131_101)]
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8}  # Of the result alone, and of nothing before.
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def backend_of(group):
    return NUMPY if group.backend == "numpy" else attach(group.backend, "cpu")


@functools.cache
def pool(dtype):
    random, size = np.random.RandomState(0), 1 << 21
    whole = random.randint(0, 2 if dtype == "bool" else 15, size)
    return (random.normal(size=size) if dtype in FLOATS else whole).astype(dtype)


def draw(seed, rank, dtype, shape):
    return pool(dtype)[seed * 4099 + rank * 53 :][: math.prod(shape)].reshape(shape)


def cases(seed, count, shapes=SHAPES):
    """Lists of a few (dtype, shape): one for each dtype, and then some at random."""
    random = np.random.RandomState(seed)
    for i in range(count):
        dtypes = [DTYPES[i % len(DTYPES)], *random.choice(DTYPES, random.randint(3))]
        yield i, [(str(dtype), shapes[random.randint(len(shapes))]) for dtype in dtypes]


def given(group, hosts):
    """As this rank's arrays, in a pytree whose dict has another order on odd ranks."""
    xp = backend_of(group)
    first, *rest = (xp.adopt(x.T.copy()).T if x.ndim == 2 else xp.adopt(x.copy()) for x in hosts)
    return dict([("a", first), ("b", {"c": rest})][:: -1 if group.rank % 2 else 1])


def on_host(group, result):
    leaves = list(pytree.flatten(result).values())
    assert {arrays_of(x).name for x in leaves} == {group.backend}
    return [backend_of(group).to_host(x) for x in leaves]


def assert_identical(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert x.tobytes() == y.tobytes()


def assert_same_everywhere(group, hosts):
    digest = hashlib.sha256(b"".join(x.tobytes() for x in hosts)).hexdigest()
    assert group.gather_json(digest) == [digest] * group.size


def assert_reduced(found, inputs, op, part=...):
    combine = {"max": np.maximum, "min": np.minimum}.get(op, np.add)
    dtype, exact = inputs[0].dtype, np.array(inputs[0][part], np.float64)
    for x in inputs[1:]:
        combine(exact, x[part], out=exact)
    exact /= len(inputs) if op == "mean" else 1
    assert found.shape == exact.shape
    if op == "mean" and dtype.name not in FLOATS:
        assert found.dtype.name in ("float32", "float64")
    else:
        assert found.dtype == dtype
        exact = np.sign(exact) if dtype.name == "bool" else exact
    excess = abs(found - exact) - ROUNDING.get(dtype.name, 1e-6) * abs(exact)
    assert excess.max(initial=0) <= 2e-6  # In a third of the time that assert_allclose takes.


@check
def all_reduce(group):
    for seed, arrays in cases(group.size, 20):
        op = ["sum", "mean", "max", "sum", "min", "mean", "sum"][seed % 7]
        inputs = [[draw(seed, rank, *array) for array in arrays] for rank in range(group.size)]
        mine = given(group, inputs[group.rank])
        found = on_host(group, group.all_reduce(mine, op=op))
        assert_identical(on_host(group, mine), inputs[group.rank])
        for x, *each in zip(found, *inputs, strict=True):
            assert_reduced(x, each, op)
        assert_same_everywhere(
            group, [x.astype("float32") for x in found] if op == "mean" else found
        )


@check
def reduce_scatter(group):
    for seed, arrays in cases(group.size + 10, 10, SHAPES[1:]):
        op = ["sum", "mean", "max"][seed % 3]
        inputs = [[draw(seed, rank, *array) for array in arrays] for rank in range(group.size)]
        found = on_host(group, group.reduce_scatter(given(group, inputs[group.rank]), op=op))
        for x, *each in zip(found, *inputs, strict=True):
            assert_reduced(
                x, each, op, np.array_split(np.arange(len(each[0])), group.size)[group.rank]
            )


@check
def broadcast(group):
    for seed, arrays in cases(group.size + 20, 10):
        root, mine = seed % group.size, [draw(seed, group.rank, *array) for array in arrays]
        placeholder = given(group, mine)
        found = on_host(group, group.broadcast(placeholder, root=root))
        assert_identical(found, [draw(seed, root, *array) for array in arrays])
        assert_identical(on_host(group, placeholder), mine)
    odd = np.float32([-0.0, np.nan, np.inf])
    found = group.broadcast(given(group, [odd if group.rank == 0 else np.ones_like(odd)]))
    assert_identical(on_host(group, found), [odd])


@check
def all_gather(group):
    def uneven(shape, rank):
        return shape and (shape[0] * (rank % 3) // 2, *shape[1:])

    for seed, arrays in cases(group.size + 30, 10):
        inputs = [
            [draw(seed, rank, dtype, uneven(shape, rank + seed)) for dtype, shape in arrays]
            for rank in range(group.size)
        ]
        found = on_host(group, group.all_gather(given(group, inputs[group.rank])))
        joined = [
            np.concatenate(np.atleast_1d(*each, each[0])[:-1]) for each in zip(*inputs, strict=True)
        ]
        assert_identical(found, joined)


@check
def all_to_all(group):
    def bundle(seed, arrays, source, target):
        shapes = [(dtype, shape and (shape[0] * target, *shape[1:])) for dtype, shape in arrays]
        return [draw(seed, source * 10 + target, *array) for array in shapes]

    for seed, arrays in cases(group.size + 40, 10, SHAPES[:-2]):
        ranks, me = range(group.size), group.rank
        found = group.all_to_all([given(group, bundle(seed, arrays, me, to)) for to in ranks])
        for source in ranks:
            assert_identical(on_host(group, found[source]), bundle(seed, arrays, source, me))


@check
def numbers_stay_numbers(group):
    n, me = group.size, group.rank
    total = group.all_reduce((me, [me / 2, me == 0], np.float32(me)))
    assert total == (n * (n - 1) // 2, [n * (n - 1) / 4, True], n * (n - 1) / 2)
    assert list(map(type, [total[0], *total[1], total[2]])) == [int, float, bool, np.float32]
    assert group.all_reduce(me, op="mean") == (n - 1) / 2
    assert group.all_reduce(2**53 + 1 if me == 0 else 0) == 2**53 + 1
    assert group.all_gather(me) == list(range(n))
    assert group.broadcast(me + 0.5, root=n - 1) == n - 0.5
    assert group.all_reduce({}) == {}
    worst = group.all_reduce(given(group, [np.float32([np.nan if me == n // 2 else 1])]), op="max")
    assert np.isnan(on_host(group, worst)[0]).all()


@check
def weighted_average(group):
    """A batch of 8 that falls 7/1/0, where the rank with nothing has NaN for its mean."""
    weights = [7, 1, 0, 2.5, 0, 1, 3][: group.size]
    for seed, (dtype, size) in enumerate(
        [("float32", 9), ("float32", 300_001), ("bfloat16", 99_001)]
    ):
        inputs = [draw(seed, rank, dtype, (size,)) for rank in range(group.size)]
        mine = inputs[group.rank] if weights[group.rank] else np.full(size, np.nan, dtype)
        found = on_host(
            group, group.average_gradients(given(group, [mine]), weight=weights[group.rank])
        )
        exact = np.average(np.array(inputs, float), 0, weights)
        np.testing.assert_allclose(found[0].astype(float), exact, ROUNDING.get(dtype, 1e-6), 1e-6)
        assert_same_everywhere(group, found)
    nothing = group.average_gradients(given(group, [np.float32([np.nan])]), weight=0)
    assert on_host(group, nothing)[0].tolist() == [0]


@check
def bfloat16_on_the_wire(group):
    inputs = [draw(0, rank, "float32", (200_001,)) for rank in range(group.size)]
    [found] = on_host(group, group.all_reduce(given(group, [inputs[group.rank]]), wire="bf16"))
    assert found.dtype == np.float32
    rounded = np.array(inputs).astype("bfloat16").astype(float).sum(0)
    np.testing.assert_allclose(found, rounded, rtol=2**-8, atol=1e-6)
    assert_same_everywhere(group, [found])


@check
def handles_keep_their_order_among_other_calls(group):
    n, xs = group.size, [np.full(size, group.rank + 1, "float32") for size in (500_000, 3, 70_000)]
    handles = [group.all_reduce(given(group, [x]), async_op=True) for x in xs]
    gathered = group.all_gather(given(group, [np.int32([group.rank])] * 2), async_op=True)
    assert group.all_reduce(1) == n
    assert all(handle.done() for handle in handles)
    assert_identical(on_host(group, gathered.wait()), [np.arange(n, dtype="int32")] * 2)
    for handle, x in reversed(list(zip(handles, xs, strict=True))):
        assert_identical(on_host(group, handle.wait()), [np.full_like(x, n * (n + 1) / 2)])


@check
def messages(group):
    n, me = group.size, group.rank
    right, left = (me + 1) % n, (me - 1) % n
    for seed, arrays in cases(n + 50, 10):  # All send before any receives.
        group.send(given(group, [draw(seed, me, *array) for array in arrays]), right, tag=seed)
    for seed, arrays in reversed(list(cases(n + 50, 10))):
        found = on_host(group, group.recv(left, tag=seed))
        assert_identical(found, [draw(seed, left, *array) for array in arrays])
    group.send({"step": 3, 7: (0.5, [True])}, right)
    assert group.recv(left) == {"step": 3, 7: (0.5, [True])}


@check
def multicast_keeps_its_place_among_sends(group):
    big, sender = draw(0, 0, "float32", (300_001,)), group.size // 2
    if group.rank == sender:
        group.multicast(big, range(group.size))
        for rank in range(group.size):
            group.send(rank, rank)
        group.multicast(-1, reversed(range(group.size)))
    assert_identical(on_host(group, group.recv(sender)), [big])
    assert [group.recv(sender), group.recv(sender)] == [group.rank, -1]


@check
def split(group):
    members = list(range(group.rank % 2, group.size, 2))
    half = group.split(group.rank % 2)
    assert (half.rank, half.size) == (members.index(group.rank), len(members))
    x = np.full(100_000, group.rank, "float32")
    for _ in range(1 + group.rank % 2):  # The halves need not keep in step.
        assert_identical(on_host(half, half.all_reduce(given(half, [x]))), [x * 0 + sum(members)])
    group.send(-1, members[(half.rank + 1) % half.size])
    half.send(group.rank, (half.rank + 1) % half.size)
    assert half.recv((half.rank - 1) % half.size) == members[half.rank - 1]
    assert group.recv(members[half.rank - 1]) == -1
    assert half.split("all").all_gather(group.rank) == members
    assert group.all_reduce(1) == group.size


@check
def a_mismatch_shows_both_sides_everywhere_and_does_no_harm(group):
    def w(shape=(2, 3), dtype="float32", name="w"):
        return {name: backend_of(group).adopt(np.zeros(shape, dtype))}

    for odd_call, both in [
        (group.barrier, ["all_reduce", "barrier"]),
        (lambda: group.all_reduce(w((3, 2))), ["[2, 3]", "[3, 2]"]),
        (lambda: group.all_reduce(w((900_000,))), ["[2, 3]", "[900000]"]),
        (lambda: group.all_reduce(w(dtype="int64")), ["float32", "int64"]),
        (lambda: group.all_reduce(w(name="v")), ["array w", "none"]),
        (lambda: group.all_reduce(w(), op="max"), ["sum", "max"]),
    ][: 6 * (group.size > 1)]:
        with pytest.raises(mlxcluster.Mismatch) as raised:
            odd_call() if group.rank == group.size - 1 else group.all_reduce(w())
        for phrase in [*both, "rank 0 (", f"rank {group.size - 1} ("]:
            assert phrase in str(raised.value)
    assert group.all_reduce(1) == group.size


if __name__ == "__main__":
    with mlxcluster.init() as world:
        for each in CHECKS:
            each(world)
        sys.stdout.write(f"passed {len(CHECKS)} checks by {world.transport}\n")
