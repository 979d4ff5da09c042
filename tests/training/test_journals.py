"""One folder's journals become another's."""

import pytest

from mlxcluster.errors import PeerLost
from mlxcluster.training import journals, transfer
from mlxcluster.training.run_folder import JOURNALS, METRICS, ROLLOUTS, VALIDATION, RunFolder
from tests.support.ranks import on_ranks


def folder_of(path, sides):
    """Step i was taken by `sides[i - 1]`. All sides sample alike, but for one token early on."""
    path.mkdir()
    folder = RunFolder(path)
    for step, side in enumerate(sides, 1):
        text = side if step == 3 else "x" * 3 * journals.TAIL_BYTES
        folder.append(ROLLOUTS, [{"step": step, "completion": text}])
        folder.append(METRICS, [{"step": step, "loss": 1.0, "step_seconds": ord(side)}])
        folder.append(VALIDATION, [{"step": step, "completion": side}])
    return folder


def contents(folder):
    return [path.exists() and path.read_bytes() for path in map(folder.path.joinpath, JOURNALS)]


@pytest.mark.parametrize(
    ("theirs", "mine", "fork"),
    [
        ("ssaaa", "", None),
        ("ssaaa", "ss", None),
        ("ssaaa", "ssaaa", None),
        ("ssaaa", "ssb", 2),
        ("ssaaa", "ssbbb", 2),  # The rollouts have the same length and the same end.
        ("ssa", "ssaaa", 3),
        ("aa", "bb", -1),
    ],
)
def test_only_what_follows_the_fork_is_replaced(tmp_path, theirs, mine, fork):
    source, copy = folder_of(tmp_path / "source", theirs), folder_of(tmp_path / "copy", mine)

    def work(group):
        if group.rank:
            return journals.take(group, copy, 0)
        journals.give(group, source, 1)
        return group.bytes_sent

    sent, found = on_ranks(2, work)
    assert (found, contents(copy)) == (fork, contents(source))
    assert sorted(path.name for path in copy.path.iterdir()) == sorted(JOURNALS)
    if mine.startswith("ss"):
        assert sent < 3 * 3 * journals.TAIL_BYTES


def test_a_source_that_is_lost_half_way_leaves_the_copy_as_it_was(tmp_path):
    source, copy = folder_of(tmp_path / "source", "ssaaa"), folder_of(tmp_path / "copy", "ssbb")
    before = contents(copy)

    def work(group):
        if group.rank:
            with pytest.raises(PeerLost):
                journals.take(group, copy, 0)
            return
        transfer.hear(group, 1)
        transfer.tell(group, [1], 0)
        transfer.send(group, [1], source.path / METRICS)
        transfer.hear(group, 1)
        group.abandon(OSError("unplugged"))

    on_ranks(2, work)
    assert contents(copy) == before
