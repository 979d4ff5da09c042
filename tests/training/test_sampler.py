import pytest

from mlxcluster.training.sampler import draws, in_turn
from tests.support.ranks import on_ranks


def test_each_epoch_takes_every_example_once_in_a_new_order():
    examples = [draw.example for start in range(0, 21, 3) for draw in draws(0, 10, start, 3)]
    assert sorted(examples[:10]) == sorted(examples[10:20]) == list(range(10))
    assert examples[:10] != examples[10:20]
    assert examples[:10] != [draw.example for draw in draws(1, 10, 0, 10)]


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_work_that_ranks_take_in_turn_comes_back_in_order(size):
    def work(group):
        return in_turn(group, 5, lambda mine: [[i, group.rank] for i in mine])

    assert on_ranks(size, work) == [[[i, i % size] for i in range(5)]] * size
