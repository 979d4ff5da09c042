"""Of a long matrix, a fixed sample runs by default. ALL_FAULTS=1 runs every case."""

import os
from collections import Counter, defaultdict

import pytest

ALL_FAULTS = os.environ.get("ALL_FAULTS")
long_matrix = pytest.mark.skipif(not ALL_FAULTS, reason="needs ALL_FAULTS=1")


def by_default_only(sample, values):
    """Parameters for all `values`, of which those outside the sample need ALL_FAULTS=1."""
    return [x if x in sample else pytest.param(x, marks=long_matrix) for x in values]


def skip_all_but_samples(items):
    """A test marked `sampled` keeps a few cases, in which each value of each parameter occurs.

    `sampled(backend=["mlx"])` also keeps every case that has one of these values.
    """
    matrices = defaultdict(list)
    for item in items:
        is_skipped = any(mark.args[0] for mark in item.iter_markers("skipif"))
        if item.get_closest_marker("sampled") and not is_skipped:
            matrices[item.function].append(item)
    for cases in matrices.values():
        for case in set(cases) - set(_sample(cases)):
            case.add_marker(long_matrix)


def _sample(cases):
    values = {case: {(k, repr(x)) for k, x in case.callspec.params.items()} for case in cases}
    given = cases[0].get_closest_marker("sampled").kwargs
    always = {(k, repr(x)) for k, some in given.items() for x in some}
    kept = [case for case in cases if values[case] & always]
    uses = Counter(value for case in kept for value in values[case])
    while fresh := [case for case in cases if values[case] - uses.keys()]:
        kept.append(min(fresh, key=lambda case: sum(uses[value] for value in values[case])))
        uses.update(values[kept[-1]])
    return kept
