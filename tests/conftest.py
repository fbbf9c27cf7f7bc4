import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support.clock import Clock
from tests.support.postgres_server import Postgres
from tests.support.redis_server import Redis
from tidegate._server.features.usage import service as usage

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # As in the server: each full collection would otherwise walk everything that was imported.
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def patient_usage(monkeypatch):
    """On a loaded machine, a read of usage would stop waiting for the last calls to be stored."""
    monkeypatch.setattr(usage, "_FLUSH_WAIT_SECONDS", 30)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def redis(tmp_path):
    """A Redis of this test's own, which it may break."""
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    """A cluster that tests share, each with a database of its own."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """An empty database on each engine."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tidegate.db"
    return request.getfixturevalue("postgres").new_database()
