import pytest

from tests.portal.visitors import Visitor
from tests.support.receiver import Receiver


@pytest.fixture
def engine():
    """A test of the portal's own SQL overrides it, to run on both."""
    return "sqlite"


@pytest.fixture
async def node(request, open_node, engine):
    settings = {
        "outbound_allow": "127.0.0.1",
        "webhook_retry_seconds": "0",
        "run_retry_seconds": "",
    }
    if engine == "postgres":
        settings["database_url"] = request.getfixturevalue("postgres").new_database()
    async with open_node(**settings) as node:
        yield node


@pytest.fixture
async def tenant(node):
    return await node.new_tenant(name="Acme")


@pytest.fixture
async def visitor(node, tenant):
    return await Visitor.of(node, tenant)


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver
