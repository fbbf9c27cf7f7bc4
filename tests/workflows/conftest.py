import pytest

from tests.support.receiver import Receiver
from tests.support.templates import copy_postgres_template
from tests.workflows.customer import Customer, serve


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """A database of the test's own on each engine, since a node starts every workspace's runs."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tidegate.db"
    return copy_postgres_template(request.getfixturevalue("postgres"))


@pytest.fixture
async def target():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def node(tmp_path, clock, database_url, target):
    async with serve(tmp_path, clock, database_url) as node:
        yield node


@pytest.fixture
async def acme(node, target):
    return await Customer.of(node, target)


@pytest.fixture
async def pair(tmp_path, clock, database_url, redis, target):
    """Two nodes that share a database and a counter store."""
    shared = {"redis_url": redis.url, "store_timeout_ms": 30_000}
    async with (
        serve(tmp_path / "a", clock, database_url, **shared) as first,
        serve(tmp_path / "b", clock, database_url, first.workspace, **shared) as second,
    ):
        yield first, second
