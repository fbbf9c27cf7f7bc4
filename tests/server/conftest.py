import pytest

from tests.support.node import Node


@pytest.fixture
async def node(tmp_path, clock):
    """The embedded server, on the test's clock."""
    async with Node(tmp_path, clock.time) as node:
        yield node
