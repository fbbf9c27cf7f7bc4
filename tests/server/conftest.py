import pytest


@pytest.fixture
async def node(open_node):
    """The embedded server, on the test's clock."""
    async with open_node() as node:
        yield node
