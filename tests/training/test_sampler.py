import pytest

from mlxcluster.training.sampler import draws, reassemble, round_robin


def test_each_epoch_takes_every_example_once_in_a_new_order():
    examples = [draw.example for start in range(0, 21, 3) for draw in draws(0, 10, start, 3)]
    assert sorted(examples[:10]) == sorted(examples[10:20]) == list(range(10))
    assert examples[:10] != examples[10:20]
    assert examples[:10] != [draw.example for draw in draws(1, 10, 0, 10)]


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_round_robin_can_be_undone(size):
    assert reassemble([round_robin(range(5), rank, size) for rank in range(size)]) == [
        0,
        1,
        2,
        3,
        4,
    ]
