import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, fleets, needs_mlx, needs_program
from tests.support.backends import SKIPS_FUSING
from tests.support.jobs import TOKEN, finish

EXAMPLES = ROOT / "scripts/examples"


def assert_all_learn_the_same(output, size):
    """Chance has a loss of 1.39."""
    losses = [float(loss) for loss in re.findall(r"epoch 3  loss (\S+)", output)]
    assert losses == pytest.approx([losses[0]] * size, rel=0.01)
    assert losses[0] < 0.2


@pytest.mark.parametrize("fleet", fleets("mlx,torch,torch"))
def test_the_tour(jobs, fleet):
    out = jobs.mlxcluster(f"run {EXAMPLES}/collectives.py --local {fleet}").finish().ok().out
    assert "[0] <Group: rank 0 of 3, mlx over socket> sum [6.0, 6.0]" in out
    assert "[1] gathered [0, 0, 1, 0, 1, 2] from [0, 1, 2]" in out
    assert "[0] from the left [3.0, 3.0]" in out
    assert "[2] ranks of my parity [0, 2]" in out


UNFUSED = """
import runpy, sys
from tests.support.backends import without_fusing
sys.path.insert(0, {!r})
with without_fusing():
    runpy.run_module("train_mlx", run_name="__main__")
"""


@needs_mlx
def test_the_mlx_loop(jobs):
    script = EXAMPLES / "train_mlx.py"
    if SKIPS_FUSING:
        Path("unfused.py").write_text(UNFUSED.format(str(EXAMPLES)))
        script = "unfused.py"
    job = jobs.mlxcluster(f"run {script} --local mlx,mlx,mlx")
    assert_all_learn_the_same(job.finish().ok().out, 3)


def test_the_torch_loop(jobs):
    job = jobs.start([sys.executable, EXAMPLES / "train_torch.py"])
    assert_all_learn_the_same(job.finish().ok().out, 2)


@needs_mlx
@needs_program("docker-compose")
def test_the_compose_file_is_valid_and_its_four_nodes_train_together(jobs, lab):
    config = subprocess.check_output(
        ["docker-compose", "-f", EXAMPLES / "docker/compose.yaml", "config", "--format=json"],
        env=os.environ | {"MLXCLUSTER_TOKEN": TOKEN},
    )
    services, hosts = json.loads(config)["services"], lab.hosts(4)
    lab.switch(hosts)
    ranks = []
    for host, service in zip(hosts, services.values(), strict=True):
        assert (ROOT / service["build"]["dockerfile"]).exists()
        assert service["build"]["context"] == str(ROOT)
        assert services[service["environment"]["MASTER_ADDR"]]["environment"]["RANK"] == "0"
        words = [word.replace("/opt/mlxcluster", str(ROOT)) for word in service["command"]]
        env = service["environment"] | {"MASTER_ADDR": "10.1.0.1"}
        ranks.append(jobs.start([*host.prefix, sys.executable, "-m", "mlxcluster", *words], **env))
    assert_all_learn_the_same("".join(result.ok().out for result in finish(ranks)), 4)
