import pytest

from tests.control.conftest import shared_database  # noqa: F401
from tests.support.receiver import Receiver
from tests.webhooks.vendor import Vendor


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def vendor(tmp_path, clock, receiver, shared_database):  # noqa: F811
    async with Vendor(tmp_path, clock, receiver, database_url=shared_database) as vendor:
        yield vendor
        # The next test's worker would call what is left, at a port that is no longer this test's.
        for project in (await vendor.ok("GET", "/v1/projects"))["data"]:
            await vendor.ok("DELETE", f"/v1/projects/{project['id']}")
