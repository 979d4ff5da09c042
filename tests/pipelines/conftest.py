import pytest

from tests.pipelines.parts import builder, write_inputs


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return builder(tmp_path_factory)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
