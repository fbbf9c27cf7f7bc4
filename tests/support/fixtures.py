"""The fixtures that need none of the server's dependencies."""

import pytest

from tests.support.clock import Clock
from tests.support.redis_server import Redis


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def redis(tmp_path):
    """A Redis of this test's own, which it may break."""
    with Redis(tmp_path) as server:
        yield server
