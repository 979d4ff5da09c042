import json

from tests.support.hub import COMMIT, hub

SCRIPT = """
import sys
from mlxcluster.lm import find_model
print(*sorted(path.name for path in find_model(sys.argv[1]).folder.iterdir()))
"""
SERVED = {"config.json": '{"model_type": "llama"}', "model.safetensors": "weights"}
LISTED = [*SERVED, "pytorch_model.bin", "modeling.py", "onnx/config.json", "trainer_state.json"]


def without_trees(path):
    if path in ("/api/models/owner/small", "/api/models/owner/small/revision/main"):
        siblings = [{"rfilename": name} for name in LISTED]
        return json.dumps({"id": "owner/small", "sha": COMMIT, "siblings": siblings})
    return SERVED.get(path.removeprefix("/owner/small/resolve/").partition("/")[2])


def test_a_mirror_that_lists_no_tree_serves_a_model_by_its_files_names(tmp_path):
    with hub(without_trees, SCRIPT, tmp_path) as fetch:
        assert fetch("owner/small") == "config.json model.safetensors"
        assert "owner/other is no folder here, and the hub did not serve it" in fetch("owner/other")
    assert fetch("owner/small", HF_HUB_OFFLINE="1") == "config.json model.safetensors"
