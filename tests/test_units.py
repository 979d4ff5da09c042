import pytest

from applications.grpo.settings import GrpoSettings
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.spec import WorkerSettings
from mlxcluster.serve.settings import ServeSettings


@pytest.mark.parametrize("text", ["8GB", "8", "8 GiB", "8192mb"])
def test_a_size_is_the_same_in_every_flag(text, monkeypatch):
    machine = Resources(host="", system="", cores=1, memory_bytes=1)
    found = [
        GrpoSettings(max_memory=text).allowed_bytes(),
        *ServeSettings(memory=(text,)).memory_bytes(),
        machine.limited(WorkerSettings(memory=text)).memory_bytes,
    ]
    monkeypatch.setenv("MLXCLUSTER_MAX_MEMORY", text)
    assert [*found, GrpoSettings().allowed_bytes()] == [8 * 2**30] * 4
