import json

from tests.support.hub import COMMIT, hub

SCRIPT = """
import sys
from mlxcluster.lm import find_model
print(*sorted(path.name for path in find_model(sys.argv[1]).folder.iterdir()))
"""
FILES = {"config.json": '{"model_type": "llama"}', "model.safetensors": "1", "tokenizer.json": "{}"}
LISTED = [*FILES, "pytorch_model.bin", "modeling.py", "onnx/config.json", "trainer_state.json"]


def test_a_mirror_that_lists_no_tree_serves_a_model_even_after_a_broken_download(tmp_path):
    def without_trees(path):
        if path in ("/api/models/owner/small", "/api/models/owner/small/revision/main"):
            siblings = [{"rfilename": name} for name in LISTED]
            return json.dumps({"id": "owner/small", "sha": COMMIT, "siblings": siblings})
        return served.get(path.removeprefix("/owner/small/resolve/").partition("/")[2])

    with hub(without_trees, SCRIPT, tmp_path) as fetch:
        served = FILES | {"tokenizer.json": None}
        assert "owner/small is no folder here, and the hub did not serve it" in fetch("owner/small")
        served = FILES
        assert fetch("owner/small").split() == [*FILES]
    assert fetch("owner/small", HF_HUB_OFFLINE="1").split() == [*FILES]
