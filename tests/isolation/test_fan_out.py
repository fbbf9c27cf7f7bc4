"""Fan-out runs in short steps, chains end, and a tenant's stored bytes are bounded."""

import asyncio

import pytest
from sqlalchemy import event, func, select

from tests.support.loop_passes import LoopPasses
from tests.support.processes import eventually
from tests.support.rows import multiply
from tests.workflows.customer import MINUTE
from tidegate._server.features.storage.tables import stored_bytes
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.features.workflows import refusals, triggers
from tidegate._server.features.workflows.tables import run_inputs, runs, workflows
from tidegate._server.time_sharing import ITEMS_PER_STEP

FULL = (409, "STORAGE_LIMIT_REACHED")
ON_BOTH = pytest.mark.parametrize(
    "database_url", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
NO_WORKERS = pytest.mark.parametrize("settings", [{"role": "traffic"}])
ONE_MB = pytest.mark.parametrize("settings", [{"tenant_storage_mb": 1}])


async def scalar(node, query):
    async with node.database.read() as connection:
        return await connection.scalar(query)


async def refusal_counts(acme):
    (minute, *_) = await acme.listed("/v1/run-refusals")
    return minute["recorded"], minute["unrecorded"], minute["cut"]


@NO_WORKERS
async def test_500_listeners_for_failures_are_bounded_and_counted(node, acme, clock, monkeypatch):
    monkeypatch.setattr(refusals, "RECORDED_REFUSALS_PER_MINUTE", 100)
    await acme.budget("1/hour")
    workflow = await acme.workflow(event_types=["run.failed"])
    await multiply(node.database, workflows, workflow["id"], 500)
    await acme.start(workflow)
    monkeypatch.setattr(triggers, "MAX_CHAINED_RUNS_PER_MINUTE", 400)
    with LoopPasses().watch(monkeypatch, triggers, "RunRequest") as passes:
        assert (await acme.send(workflow)).status == 429
    # The first failure may start 400 runs. The 99 of them that are recorded start none.
    assert await refusal_counts(acme) == (100, 301, 100 + 99 * 500)
    assert (passes.total, passes.most) == (2 * ITEMS_PER_STEP, ITEMS_PER_STEP)
    listed = await node.ok("GET", "/v1/runs?limit=1")
    assert listed["meta"]["unrecordedRefusals"] == 301 + 100 + 99 * 500

    clock.advance(MINUTE)
    monkeypatch.setattr(refusals, "RECORDED_REFUSALS_PER_MINUTE", 1)
    assert (await acme.send(workflow)).status == 429
    assert await refusal_counts(acme) == (1, 400, 100)


@NO_WORKERS
async def test_a_spent_budget_still_defers_the_listeners_that_wait(node, acme, monkeypatch):
    monkeypatch.setattr(refusals, "RECORDED_REFUSALS_PER_MINUTE", 0)
    await acme.budget("10/hour")
    workflow = await acme.workflow(event_types=["order.paid"])
    await multiply(node.database, workflows, workflow["id"], 200)
    patient = await acme.workflow(event_types=["order.paid"], on_limit="defer")
    await acme.publish()
    assert [run["deferred"] for run in await acme.runs(workflow_id=patient["id"])] == [True]
    assert (len(await acme.runs()), await refusal_counts(acme)) == (11, (0, 190, 0))


@NO_WORKERS
async def test_deliveries_are_written_in_steps(node, acme, target):
    webhook = await node.ok("POST", "/v1/webhooks", {"tenant_id": acme.id, "url": target.url})
    await multiply(node.database, webhooks, webhook["id"], 50)
    batch = {"events": [{"tenant_id": acme.id, "type": "a", "data": n} for n in range(20)]}

    def count_rows(connection, cursor, statement, rows, *_):
        if statement.startswith("INSERT INTO deliveries"):
            passes.count(len(rows))

    event.listen(node.database.writer.sync_engine, "before_cursor_execute", count_rows)
    with LoopPasses() as passes:
        await node.ok("POST", "/v1/events/batch", batch)
    assert (passes.total, passes.most) == (1_000, ITEMS_PER_STEP)
    assert {each["pending"] for each in await acme.listed("/v1/webhooks")} == {20}


@ON_BOTH
async def test_a_shared_input_is_stored_once_and_goes_with_its_runs(node, acme, target, clock):
    await acme.budget("3/hour")
    workflow = await acme.workflow(event_types=["order.paid"])
    await multiply(node.database, workflows, workflow["id"], 5)
    await acme.publish(data="x" * 250_000)
    (body,) = {arrival.body for arrival in await target.got(3)}
    assert await scalar(node, select(func.sum(func.length(runs.c.input)))) == 0
    assert await scalar(node, select(func.sum(func.length(run_inputs.c.body)))) == len(body)
    listed = await acme.settled()
    assert {(run["input"], run["input_bytes"]) for run in listed} == {
        (body[:1024].decode(), len(body))
    }
    assert (await acme.run(listed[-1]["id"]))["input"] == body.decode()

    await node.app.state.workflows.prune()
    await acme.budget("4/hour")
    await node.ok("POST", f"/v1/runs/{listed[-1]['id']}/retry")
    assert (await target.got(4))[-1].body == body
    await acme.settled()
    clock.advance(8 * 24 * 60 * MINUTE)
    await node.app.state.workflows.prune()
    assert await scalar(node, select(func.count()).select_from(run_inputs)) == 0


@ON_BOTH
async def test_a_refused_run_past_the_bound_keeps_its_record_and_says_what_it_lost(node, acme):
    node.app.state.workflows.inputs.refused.max_bytes = 250_000
    await acme.budget("1/hour")
    workflow = await acme.workflow()
    await acme.start(workflow)
    answers = await asyncio.gather(*(acme.send(workflow, data=b"x" * 100_000) for _ in range(4)))
    assert {answer.error for answer in answers} == {(429, "RATE_LIMITED")}
    await acme.send(workflow, data=b"small")
    await node.app.state.recount_storage()
    await acme.send(workflow, data=b"x" * 100_000)
    refused = await acme.runs(status="failed")
    assert [run["input_dropped"] for run in refused] == [False, False, True, True, False, True]
    assert await scalar(node, select(func.sum(func.length(runs.c.input)))) == 200_005
    lost = await acme.run(refused[2]["id"])
    assert (lost["reason"], lost["input"], lost["input_bytes"]) == ("RATE_LIMITED", "", 100_000)
    await acme.budget("9/hour")
    assert (await node.call("POST", f"/v1/runs/{lost['id']}/retry")).error == (409, "CONFLICT")
    assert (await node.call("POST", f"/v1/runs/{refused[0]['id']}/retry")).status == 202


@ONE_MB
@ON_BOTH
async def test_a_tenant_whose_inputs_fill_its_room_is_refused_until_some_go(node, acme, target):
    large = b"x" * 600_000
    first, second = await acme.workflow(), await acme.workflow(event_types=["order.paid"])
    for _ in range(2):
        await acme.start(first, data=large)
    await node.app.state.recount_storage()
    refused = await acme.send(second, data=large)
    assert (refused.error, refused.json["details"]["maxBytes"]) == (FULL, 2**20)
    assert (await acme.send(await acme.workflow(mode="sync"), data=large)).error == FULL
    await acme.publish(data="x" * 2_000)
    reasons = [(run["source"], run["reason"]) for run in await acme.runs(status="failed")]
    assert reasons == [("webhook", FULL[1]), ("event", FULL[1])]
    assert (await acme.send(second, {"n": 1})).headers["X-RateLimit-Remaining"] == "297"
    other = await acme.of(node, target)
    await other.start(await other.workflow(), data=large)

    await node.ok("DELETE", f"/v1/workflows/{first['id']}")
    await node.app.state.workflows.prune()
    await node.app.state.recount_storage()
    await acme.start(second, data=large)
    await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
    await node.app.state.recount_storage()
    assert await scalar(node, select(func.count()).select_from(stored_bytes)) == 0


@ONE_MB
@ON_BOTH
async def test_a_tenants_undelivered_events_are_bounded_and_none_is_lost(node, acme, target):
    async def is_delivered():
        return not (await acme.listed("/v1/webhooks"))[0]["pending"]

    released = target.hold()
    await node.ok("POST", "/v1/webhooks", {"tenant_id": acme.id, "url": f"{target.url}/"})
    ids = [await acme.publish(data="x" * 250_000) for _ in range(5)]
    await node.app.state.recount_storage()
    another = {"tenant_id": acme.id, "type": "order.paid", "data": "x" * 250_000}
    assert (await node.call("POST", "/v1/events", another)).error == FULL
    assert (await node.call("POST", "/v1/events", another | {"id": ids[0]})).status == 200
    await acme.publish(env="test")
    released.set()
    await eventually(is_delivered)
    assert [arrival.json["id"] for arrival in target.at()] == ids
    await node.app.state.recount_storage()
    await acme.publish()
