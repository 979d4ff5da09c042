import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlxcluster import disk
from tests.support import needs_program
from tests.support.disks import mounted, read, small_disk, write


@needs_program("mkfs.xfs")
def test_a_clone_takes_no_room_where_the_disk_can_share_it(tmp_path):
    (image := tmp_path / "image").touch()
    os.truncate(image, 300 << 20)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    with mounted(tmp_path / "xfs", "-o", "loop", image) as folder:
        (folder / "model").write_bytes(weights := os.urandom(8 << 20))
        free = shutil.disk_usage(folder).free
        disk.clone(folder / "model", folder / "clone")
        assert free - shutil.disk_usage(folder).free < 1 << 20
        assert (folder / "clone").read_bytes() == weights
        with (folder / "clone").open("r+b") as file:
            file.write(b"changed")
        assert (folder / "model").read_bytes() == weights
    image.unlink()


def test_a_copy_that_does_not_fit_leaves_nothing(tmp_path):
    (tmp_path / "model").write_bytes(bytes(2 << 20))
    with small_disk(tmp_path / "small", 1) as folder:
        with pytest.raises(OSError, match="No space"):
            disk.clone(tmp_path / "model", folder / "clone")
        assert list(folder.iterdir()) == []


def test_only_a_dead_process_loses_its_draft(tmp_path):
    mine = {".draft/a": "1", ".mlxcluster-draft/b": "2", ".mlxclusterignore": "3"}
    write({tmp_path / name: text for name, text in mine.items()})
    script = """if True:
        import os, pathlib, sys
        from mlxcluster import disk
        with disk.draft_in(pathlib.Path(sys.argv[1])) as draft:
            draft.write_text("dead")
            os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert "dead" in read(tmp_path).values()
    with disk.draft_in(Path(tmp_path)) as draft:
        draft.write_text("alive")
        disk.clear_drafts(tmp_path)
        assert read(tmp_path) == mine | {draft.name: "alive"}
