import asyncio

import pytest

from tests.support.redis_groups import cluster
from tidegate._counters.opening import open_store
from tidegate._counters.store import run_soon


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


class ThroughLoop:
    """Gives a store's event-loop channel the blocking interface, so one test runs on both."""

    def __init__(self, store):
        self._store = store
        self._runner = asyncio.Runner()
        self.health = store.health

    def run(self, operation):
        async def submit():
            return await run_soon(self._store, operation)

        return self._runner.run(submit())

    def close(self):
        self._runner.close()


@pytest.fixture
def opener(clock):
    """Opens stores on the test's clock, and closes them after it."""
    opened = []

    def open_one(url, channel="thread", on_failure="open", timeout=10):
        store = open_store(url, on_failure, timeout, clock.time)
        opened.append(ThroughLoop(store) if channel == "loop" else store)
        return opened[-1]

    yield open_one
    for store in opened:
        store.close()


@pytest.fixture(params=["thread", "loop"])
def channel(request):
    return request.param


@pytest.fixture(params=["memory", "redis", "cluster"])
def store(request, opener, channel):
    """Every store, empty."""
    if request.param == "memory":
        return opener("memory://", channel)
    servers = request.getfixturevalue(f"shared_{request.param}")
    servers.call("FLUSHALL")
    return opener(servers.url, channel)
