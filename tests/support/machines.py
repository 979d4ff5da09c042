"""Workers as a queue sees them."""

import importlib.util

from mlxcluster.jobs.resources import FRAMEWORKS, Resources

GB = 1 << 30
INSTALLED = {name: "1" for name in FRAMEWORKS if importlib.util.find_spec(name)}


def machine(name, cores=2, memory_gb=8, gpus=0, frameworks=INSTALLED, **more):
    cuda = [{"name": "a GPU", "memory_bytes": 8 * GB}] * gpus
    facts = {"cores": cores, "memory_bytes": memory_gb * GB, "frameworks": frameworks}
    return Resources(host=name, system="Linux", cuda=cuda, **facts, **more)
