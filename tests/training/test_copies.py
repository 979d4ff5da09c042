"""What a run's folders give each other."""

import contextlib

from mlxcluster.training import best
from mlxcluster.training.checkpoints import Manifest
from mlxcluster.training.copies import Copies
from mlxcluster.training.recorder import Recorder
from mlxcluster.training.run_folder import METRICS, RunFolder
from tests.support.ranks import on_ranks


def test_the_best_checkpoint_is_taken_from_a_folder_that_gets_no_more_of_them(tmp_path):
    """As when a side wins whose nodes come after the first two of the side that has lost."""
    settings = {"keep_checkpoints": 1}

    def work(group):
        (path := tmp_path / str(group.rank)).mkdir()
        folder = RunFolder(path)
        folder.append(METRICS, [{"step": 4, "val_loss": 2.0}, {"step": 8, "val_loss": 1.0}])
        recorder = Recorder(folder, settings, {}, None, contextlib.ExitStack())
        recorder.is_writer, recorder.is_holder = True, group.rank < 2
        step = 4 if recorder.is_holder else 8
        manifest = Manifest(step, 0, step, settings, {})
        recorder.save_as_best(manifest, lambda x: (x / "weights").write_text(f"of {step}"))
        Copies(group, recorder, [0, 1, 2], [0, 1]).spread_best()
        return best.marked_step(folder), (path / "best/weights").read_text()

    assert on_ranks(3, work) == [(8, "of 8")] * 3
