from collections import namedtuple

import numpy as np
import pytest

from mlxcluster.arrays import pytree
from mlxcluster.arrays.random import Stream


def test_a_stream_is_the_same_in_every_release():
    """Resumed runs and mixed fleets depend on these exact numbers."""
    assert Stream(0, "order", 0).permutation(8).tolist() == [5, 3, 4, 2, 0, 1, 6, 7]


def test_a_stream_does_not_depend_on_how_it_is_read():
    in_parts = Stream(1, "a")
    assert [*in_parts.uniform(2), *in_parts.uniform(3)] == Stream(1, "a").uniform(5).tolist()


def test_keys_that_look_alike_give_other_streams():
    keys = [(1, 23), (12, 3), ("1", 23), (1, 23, 0), (-1, 23)]
    assert len({Stream(*key).uniform(1)[0] for key in keys}) == len(keys)


def test_gumbel_noise_has_its_known_moments():
    noise = Stream(0).gumbel(200_000)
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.03)


def test_a_nest_is_rebuilt_with_its_own_containers():
    point = namedtuple("point", "x y")
    value = {"b": [1, (2, {"c": 3})], "a": point(4, 5)}
    leaves = pytree.flatten(value)
    assert list(leaves) == ["a.0", "a.1", "b.0", "b.1.0", "b.1.1.c"]
    doubled = pytree.rebuild(value, {path: 2 * x for path, x in leaves.items()})
    assert doubled == {"b": [2, (4, {"c": 6})], "a": (8, 10)}
    assert doubled["a"].y == 10


def test_two_leaves_with_one_path_are_refused():
    with pytest.raises(ValueError, match=r"a\.b"):
        pytree.flatten({"a.b": 1, "a": {"b": 2}})
