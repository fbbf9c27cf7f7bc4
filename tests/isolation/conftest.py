import pytest

from tests.support.receiver import Receiver
from tests.support.templates import copy_postgres_template
from tests.workflows.customer import Customer, serve


@pytest.fixture
def database_url(request):
    """SQLite, unless a test is parametrized indirectly with "postgres"."""
    if getattr(request, "param", "sqlite") == "postgres":
        return copy_postgres_template(request.getfixturevalue("postgres"))
    return None


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def target():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def node(tmp_path, clock, database_url, target, settings):
    async with serve(tmp_path, clock, database_url, **settings) as node:
        yield node


@pytest.fixture
async def acme(node, target):
    return await Customer.of(node, target)
