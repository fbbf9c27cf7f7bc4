"""A node serves only traffic, does only background work, or does both."""

import pytest

from tests.support.checks import check_body
from tests.support.processes import eventually
from tests.support.tidegate_server import environment
from tests.workflows.customer import MINUTE, Customer, serve
from tidegate import TidegateError
from tidegate._server.outbound import worker
from tidegate._server.settings import load_settings
from tidegate._server.web import background


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_traffic_node_leaves_its_work_to_a_background_node(
    tmp_path, clock, database_url, redis, target, monkeypatch
):
    monkeypatch.setattr(worker, "POLL_SECONDS", 3_600)  # So only a wake-up finds new work.
    shared = {"redis_url": redis.url, "store_timeout_ms": 30_000, "metrics_token": "s3cret"}
    async with serve(tmp_path, clock, database_url, role="traffic", **shared) as front:
        acme = await Customer.of(front, target)
        await front.ok("POST", "/v1/webhooks", {"tenant_id": acme.id, "url": f"{target.url}/hook"})
        workflow = await acme.workflow(event_types=["order.paid"])
        await acme.publish()
        assert (await acme.send(await acme.workflow("/sync", mode="sync"))).status == 200
        assert [arrival.path for arrival in target.arrivals] == ["/sync"]
        assert [run["status"] for run in await acme.runs()] == ["queued", "succeeded"]

        options = shared | {"role": "background"}
        async with serve(tmp_path, clock, database_url, front.workspace, **options) as back:
            await target.got(1, "/hook")
            await acme.settled()
            assert (await back.ok("GET", "/health/ready"))["signals"]
            assert (await back.call("GET", "/metrics", key="s3cret")).status == 200
            for path in ("/v1/ratelimit/check", "/v1/tenants", "/console/sign-in"):
                assert (await back.call("POST", path, check_body())).error == (503, "SERVER_BUSY")
            assert (await acme.ended(await acme.start(workflow)))["status"] == "succeeded"


def test_a_background_node_needs_shared_counters(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", environment(tmp_path, role=" Background"))
    with pytest.raises(TidegateError, match=r"TIDEGATE_ROLE: .*TIDEGATE_REDIS_URL"):
        load_settings()


async def test_retention_sweeps_soon_after_a_start(tmp_path, clock, target, monkeypatch):
    async def is_swept():
        return not (await node.ok("GET", "/v1/events"))["data"] and not await acme.runs()

    async with serve(tmp_path, clock, None) as node:
        acme = await Customer.of(node, target)
        await acme.ended(await acme.start(await acme.workflow()))
        assert not await is_swept()
    clock.advance(31 * 24 * 60 * MINUTE)
    monkeypatch.setattr(background, "FIRST_PAUSE_SECONDS", 0.01)
    async with serve(tmp_path, clock, None, node.workspace) as node:
        acme.node = node
        await eventually(is_swept)
