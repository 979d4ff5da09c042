"""A node that joins fetches a local model's shards as it needs them, from whoever holds them."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

from tests.support import needs_mlx, tiny_models
from tests.support.jobs import until
from tests.support.matrices import long_matrix

CODE = {"MLXCLUSTER_CODE": "orange kettle"}
HOLDER = """
import sys, time
from mlxcluster.cluster.launch.join_server import JoinServer
from mlxcluster.cluster.launch.spec import LaunchSpec

job = {"name": "lab", "wanted": 3, "started_at": 0, "run": "0" * 12, "file_key": "ab" * 32}
spec = LaunchSpec(rank=1, size=3, secret=None, folder=".", local_rank=0, local_size=1)
JoinServer(job | {"on_demand": {"shard": sys.argv[1]}}, {}, spec, None)
print("up", flush=True)
time.sleep(60)
"""
FETCHER = """
import sys
from pathlib import Path
from mlxcluster.cluster.launch import holders

holders.fetch(Path("fetched"), sys.argv[1], 5)
"""


def shards_of(host):
    paths = Path(f"home-{host}/runs").rglob("model-*.safetensors")
    return sorted(path.stem.removeprefix("model-") for path in paths)


@needs_mlx
def test_each_stage_fetches_its_own_shards_and_more_when_a_node_is_lost(on, tmp_path):
    whole = tiny_models.build("llama", tmp_path / "whole", num_hidden_layers=6)
    hidden = [tiny_models.sharded(whole, tmp_path / "model")]
    first = on(0, "serve --model model --parallel mp -n 3 --backend mlx --timeout 3", **CODE)
    second = on(1, "join --backend mlx", hiding=hidden, **CODE).wait_for("2 of 3")
    third = on(2, "join --backend mlx", hiding=hidden, **CODE)
    first.wait_for("API")
    before, last = shards_of(1), shards_of(2)
    assert before and last and "0" not in before
    assert before + last == [str(block) for block in range(int(before[0]), 6)]
    assert f"Fetching model-{before[0]}.safetensors" in second.output()[1]

    os.killpg(third.process.pid, signal.SIGKILL)
    first.wait_for("API", 2)
    assert set(shards_of(1)) >= {*before, *last}
    first.process.send_signal(signal.SIGINT)
    second.finish()
    until(lambda: shards_of(1) == [])


@long_matrix
@needs_mlx
def test_a_pipeline_waits_for_the_first_node_if_that_alone_has_a_shard(on, tmp_path):
    whole = tiny_models.build("llama", tmp_path / "whole", num_hidden_layers=4)
    hidden = [tiny_models.sharded(whole, tmp_path / "model")]
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 8)
    flags = "--parallel pipeline -n 2 --backend mlx --steps 9999 --batch-size 2 --val-examples 0"
    first = on(0, f"train --algo sft --data rows.jsonl --model model {flags} --timeout 3", **CODE)
    second = on(1, "join --backend mlx", hiding=hidden, **CODE).wait_for(" 2/9999")
    os.killpg(first.process.pid, signal.SIGKILL)
    second.wait_for("Waiting for a node to join. On rank ").wait_for("needs the model's model-")
    steps = second.output()[0].count("/9999")
    assert "ends" not in shards_of(1)
    on(0, "join --backend mlx", **CODE)
    second.wait_for("/9999", steps + 2)
    assert "ends" in shards_of(1)


def test_without_the_first_node_another_holder_serves_the_jobs_files_alone(on, jobs):
    digests = [hashlib.sha256(text).hexdigest() for text in (b"shard", b"other")]
    Path("home-1/cache").mkdir(parents=True)
    for digest, text in zip(digests, ("shard", "other"), strict=True):
        Path("home-1/cache", digest).write_text(text)

    def start(host, script, digest, **env):
        command = [*on.hosts[host].prefix, sys.executable, "-c", script, digest]
        return jobs.start(command, MLXCLUSTER_HOME=Path(f"home-{host}").absolute(), **env)

    def fetch(digest, key):
        holders = {"address": "10.1.0.1", "port": 47470, "run": "0" * 12, "key": key}
        spec = {"rank": 2, "size": 3, "secret": None, "local_rank": 0, "local_size": 1}
        spec |= {"folder": ".", "job_folder": ".", "holders": holders}
        return start(2, FETCHER, digest, MLXCLUSTER_LAUNCH_SPEC=json.dumps(spec))

    start(1, HOLDER, digests[0]).wait_for("up")
    for refused in [fetch(digests[0], "cd" * 32), fetch(digests[1], "ab" * 32)]:
        assert "no node that it reaches has it" in refused.finish().err
    assert not Path("fetched").exists()
    fetch(digests[0], "ab" * 32).finish().ok()
    assert Path("fetched").read_text() == "shard"
