import gc
import inspect
from itertools import groupby

import pytest
from hypothesis import HealthCheck, settings

from tests.support.node import Node
from tests.support.postgres_server import Postgres
from tests.support.redis_server import Redis
from tests.support.shared_nodes import SharedNodes
from tests.support.templates import copy_postgres_template
from tidegate._server.features.quotas import statements
from tidegate._server.features.usage import service as usage

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def _shares_a_node(test):
    return test.get_closest_marker("shared_node") is not None


def pytest_itemcollected(item):
    """A test that starts its own node on each database runs on PostgreSQL only with --full."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_on_postgres = any(isinstance(each, str) and each == "postgres" for each in parameters)
    if is_on_postgres and not _shares_a_node(item):
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """In each module, the tests that share a node run together, before the others."""
    by_module = [list(tests) for _, tests in groupby(items, key=lambda test: test.path)]
    items[:] = [
        test for tests in by_module for test in sorted(tests, key=_shares_a_node, reverse=True)
    ]


def pytest_collection_finish():
    # As in the server: each full collection would otherwise walk everything that was imported.
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def patient_usage(monkeypatch):
    """On a loaded machine, a read of usage would stop waiting for the last calls to be stored."""
    monkeypatch.setattr(usage, "_FLUSH_WAIT_SECONDS", 30)
    monkeypatch.setattr(statements, "_FLUSH_WAIT_SECONDS", 30)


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


@pytest.fixture(scope="module")
def shared_nodes(request, tmp_path_factory):
    with SharedNodes(
        lambda: tmp_path_factory.mktemp("node"),
        lambda: copy_postgres_template(request.getfixturevalue("postgres")),
    ) as nodes:
        yield nodes


@pytest.fixture(autouse=True)
def _stop_shared_nodes_for_other_tests(request, shared_nodes):
    """A shared node's background work would meet their patches, and write to their logs."""
    if not _shares_a_node(request.node):
        shared_nodes.close()


@pytest.fixture
def open_node(request, shared_nodes, tmp_path, clock):
    """Opens a node on the test's clock, or a workspace on a shared one if the test is so marked.

    A shared node has a database of its own, on the same engine as `database_url`.
    """

    def open_own(**settings):
        return Node(tmp_path, clock.time, **settings)

    def open_shared(database_url="sqlite:", **settings):
        engine = "sqlite" if database_url.startswith("sqlite:") else "postgres"
        return shared_nodes.client(engine, **settings)

    if not _shares_a_node(request.node):
        return open_own
    asked_for = inspect.signature(request.function).parameters
    unfit = asked_for.keys() & {"caplog", "clock", "monkeypatch", "tmp_path"}
    assert not unfit, f"A test that uses {sorted(unfit)} needs a node of its own."
    return open_shared


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server
