import pytest

from tests.support.project import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), outbound_allow="127.0.0.1") as server:
        yield server
