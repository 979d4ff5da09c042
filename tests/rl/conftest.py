import functools

import pytest

from tests.support.agents import agent as build_agent


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    @functools.cache
    def folder(family="llama", template=None):
        return build_agent(family, tmp_path_factory.mktemp("agent"), template)

    return folder
