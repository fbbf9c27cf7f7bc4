import asyncio

import pytest

from tests.support.processes import eventually
from tests.workflows.customer import MINUTE, Customer, serve
from tidegate._server.features.workflows import dispatcher
from tidegate._server.features.workflows.queues import queue_id_of
from tidegate._server.features.workflows.run_request import RunRequest


@pytest.mark.slow
async def test_a_backlog_is_bounded_over_nodes_and_holds_up_nobody(pair, target):
    acme = await Customer.of(pair[0], target, plan="starter")
    workflow, released = await acme.workflow(), target.hold()
    for n in range(4):  # Each reaches the lease's holder, whichever node took it.
        await acme.start(workflow, via=pair[n % 2])
        await target.got(n + 1)
    starter = pair[1].app.state.workflows.starter
    queue = {"workflow_id": workflow["id"], "queue_id": queue_id_of(acme.id, "live")}
    await asyncio.gather(
        *(starter.start(RunRequest(source="manual", **queue)) for _ in range(10_000))
    )
    other = await Customer.of(pair[0], target)
    run_id = await other.start(await other.workflow("/other"))
    assert (await other.ended(run_id))["status"] == "succeeded"
    assert len(target.at()) == len(await acme.runs(status="running")) == 4
    await pair[0].ok("DELETE", f"/v1/workflows/{workflow['id']}")
    released.set()
    assert await acme.runs() == []


async def test_tenants_take_turns_on_a_full_node(
    tmp_path, clock, database_url, target, monkeypatch
):
    monkeypatch.setattr(dispatcher, "MAX_DISPATCHED_TENANTS", 1)
    async with serve(tmp_path, clock, database_url, run_concurrency=1) as node:
        busy, other = [await Customer.of(node, target) for _ in range(2)]
        workflow, released = await busy.workflow(), target.hold()
        await asyncio.gather(*(busy.start(workflow) for _ in range(10)))
        await target.got(1)
        await other.start(await other.workflow("/other"))
        await eventually(lambda: node.app.state.workflows.dispatcher.worker.should_yield)
        clock.advance(1)
        released.set()
        await busy.settled()
        assert target.arrivals[1].path == "/other"


@pytest.mark.slow
async def test_a_node_that_stops_hands_its_runs_over(tmp_path, clock, database_url, target):
    target.hold()
    async with serve(tmp_path / "a", clock, database_url) as first:
        acme = await Customer.of(first, target)
        run_id = await acme.start(await acme.workflow())
        await target.got(1)
    target.answers["/"] = 200
    async with serve(tmp_path / "b", clock, database_url, first.workspace) as acme.node:
        run = await acme.ended(run_id)  # The clock stands still, so no lease has run out.
    assert [attempt["status"] for attempt in run["attempts"]] == [None, 200]
    assert [arrival.headers["webhook-id"] for arrival in target.at()] == [run_id] * 2


async def test_a_sync_run_that_was_never_recorded_ends_as_interrupted(node, acme, target, clock):
    flows, workflow = node.app.state.workflows, await acme.workflow(mode="sync")
    queue = {"workflow_id": workflow["id"], "queue_id": queue_id_of(acme.id, "live")}
    run_id, _ = await flows.starter.start(RunRequest(source="webhook", url_mode="sync", **queue))
    await flows.sync_runs.fail_lost()
    assert (await acme.run(run_id))["status"] == "running"
    clock.advance(2 * MINUTE)
    await flows.sync_runs.fail_lost()
    assert ((await acme.run(run_id))["reason"], target.arrivals) == ("INTERRUPTED", [])
    await node.ok("POST", f"/v1/runs/{run_id}/retry")
    assert (await acme.ended(run_id))["status"] == "succeeded"
