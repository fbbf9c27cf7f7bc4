from functools import partial

import pytest

from tests.remote.relay import Relay
from tests.support.project import Project, Server
from tidegate._counters.clock import REAL_TIME
from tidegate._counters.failover import Failover
from tidegate._sdk import backend


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def project(server):
    return Project(server)


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


@pytest.fixture
def cooldown(clock, monkeypatch):
    """Calling it lets the cooldown of this test's gates pass. Nothing else does."""
    time = REAL_TIME._replace(monotonic=clock.seconds)
    monkeypatch.setattr(backend, "Failover", partial(Failover, time=time))
    return partial(clock.advance, 5_000)
