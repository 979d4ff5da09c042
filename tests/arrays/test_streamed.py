import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file, save_file

from mlxcluster.arrays import streamed
from mlxcluster.arrays.streamed import lazy_tensors, save_streamed

GROWTH_MB = """
import re, sys
from pathlib import Path
from mlxcluster.arrays.streamed import lazy_tensors, save_streamed

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

folder = Path(sys.argv[1])
big, before = lazy_tensors(folder / "big")["x"], peak()
save_streamed(folder / "copy", {"x": big.shape}, lambda _: big)
print(peak() - before)
big.load()
print(peak() - before)
"""


def test_tensors_that_are_copied_in_chunks_are_the_librarys(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "CHUNK_ELEMENTS", 8)
    shapes = {"scalar": (), "vector": (21,), "matrix": (7, 3), "stack": (3, 4, 5)}
    tensors = {name: np.asarray(np.random.normal(size=x), "float32") for name, x in shapes.items()}
    save_file(tensors, tmp_path / "given")
    lazy = lazy_tensors(tmp_path / "given")
    lazy["matrix"] = lazy["matrix"].view(np.transpose).view(np.transpose)
    save_streamed(tmp_path / "copy", shapes, lazy.__getitem__)
    np.testing.assert_equal(load_file(tmp_path / "copy"), tensors)
    np.testing.assert_equal({name: x.load() for name, x in lazy.items()}, tensors)


def test_a_large_tensor_leaves_no_pages_mapped(tmp_path):
    save_file({"x": np.ones((1 << 15, 1 << 10), "float32")}, tmp_path / "big")  # 128 MB.
    printed = subprocess.check_output([sys.executable, "-c", GROWTH_MB, tmp_path])
    copying, loading = map(int, printed.split())
    assert copying < 40
    assert loading < 128 + 40
