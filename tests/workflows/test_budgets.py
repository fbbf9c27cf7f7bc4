import asyncio
from collections import Counter

import pytest
from sqlalchemy import event

from tests.support.processes import eventually
from tests.workflows.customer import MINUTE, Customer, serve
from tidegate._server.features.workflows import admission, refusals


def numbers(target, path="/"):
    return [arrival.json["n"] for arrival in target.at(path)]


async def test_budgets_are_exact_over_nodes_and_workflows_and_independent(pair, target, clock):
    acme = await Customer.of(pair[0], target, workflows={"async": "40/minute"})
    for mode, passed, status in (("async", 40, 202), ("sync", 30, 200)):
        flows = [await acme.workflow(f"/{mode}", mode=mode) for _ in range(2)]
        sending = (acme.send(flows[n % 2], via=pair[n // 2 % 2]) for n in range(passed + 10))
        answers = await asyncio.gather(*sending)
        assert Counter(answer.status for answer in answers) == {status: passed, 429: 10}
        refused = next(answer for answer in answers if answer.status == 429)
        names = ("Retry-After", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset")
        expected = [60, passed, 0, clock() // 1000 + 60]
        assert [int(refused.headers[name]) for name in names] == expected
        details = refused.json["details"]
        assert (details["scope"], details["retryAfterSeconds"]) == ("tenant", 60)
        assert ("runId" in details) == (mode == "async")
        await acme.settled()
        assert len(target.at(f"/{mode}")) == passed
    assert [run["reason"] for run in await acme.runs(status="failed")] == ["RATE_LIMITED"] * 10
    exceeded = [each["limit_id"] for each in await acme.events("limit.exceeded")]
    assert exceeded == ["workflow-async.1m", "workflow-sync.1m"]
    await acme.set(plan="starter", workflows=None)
    assert (await acme.send(flows[0], via=pair[1])).headers["X-RateLimit-Remaining"] == "1469"


async def test_every_source_shares_the_async_budget_and_a_refusal_can_be_retried(
    node, acme, target, clock
):
    await acme.budget("1/hour")
    workflow = await acme.workflow(schedule="* * * * *", event_types=["order.paid"])
    await acme.start(workflow, {"n": 0})
    run_id = (await acme.send(workflow, {"n": 1})).json["details"]["runId"]
    assert (await acme.run(run_id))["status"] == "failed"
    manual = await node.call("POST", f"/v1/workflows/{workflow['id']}/runs")
    assert manual.error == (429, "RATE_LIMITED")
    await acme.publish()
    clock.advance(MINUTE)
    await node.app.state.workflows.cron.start_due()
    refused = [(run["source"], run["reason"]) for run in await acme.runs(status="failed")]
    assert refused == [(s, "RATE_LIMITED") for s in ("webhook", "manual", "event", "schedule")]
    assert len(await acme.events("run.failed")) == 4

    again = await node.call("POST", f"/v1/runs/{run_id}/retry")
    assert (again.status, again.json["details"]["runId"]) == (429, run_id)
    await acme.budget("2/hour")
    assert await node.ok("POST", f"/v1/runs/{run_id}/retry") == {"run_id": run_id}
    assert (await acme.ended(run_id))["status"] == "succeeded"
    assert (sorted(numbers(target)), len(await acme.settled())) == ([0, 1], 5)


async def test_a_flood_is_recorded_up_to_a_bound_and_then_counted(node, acme, clock, monkeypatch):
    monkeypatch.setattr(refusals, "RECORDED_REFUSALS_PER_MINUTE", 3)
    await acme.budget("1/hour")
    workflow = await acme.workflow()
    answers = await asyncio.gather(*(acme.send(workflow) for _ in range(9)))
    ids = [answer.json["details"]["runId"] for answer in answers if answer.status == 429]
    assert ids.count(None) == 5
    assert {run["id"] for run in await acme.runs(status="failed")} == set(ids) - {None}
    clock.advance(MINUTE)
    assert (await acme.send(workflow)).json["details"]["runId"]
    counts = await acme.listed("/v1/run-refusals")
    assert [(each["recorded"], each["unrecorded"]) for each in counts] == [(1, 0), (3, 5)]
    assert (await node.ok("GET", "/v1/runs"))["meta"]["unrecordedRefusals"] == 5


async def test_deferred_runs_start_one_a_minute_until_the_budget_changes(pair, target, clock):
    acme = await Customer.of(pair[0], target, workflows={"async": "1/minute"})
    workflow, eager = await acme.workflow(on_limit="defer"), await acme.workflow("/eager")
    for n in range(5):
        answer = await acme.send(workflow, {"n": n}, via=pair[n % 2])
        assert (answer.status, "Retry-After" in answer.headers) == (202, False)
    assert [run["deferred"] for run in await acme.settled()] == [False] + [True] * 4

    clock.advance(MINUTE)
    await target.got(2)
    assert [run["deferred"] for run in await acme.settled()] == [False] * 2 + [True] * 3
    clock.advance(MINUTE)
    # The unit that has just come back is not for a newcomer, whether it would wait or not.
    assert (await acme.send(eager, via=pair[1])).status == 429
    await acme.start(workflow, {"n": 5}, via=pair[1])
    await acme.settled()
    assert numbers(target) == [0, 1, 2]

    await acme.budget("2/minute")
    await target.got(4)
    await acme.settled()
    assert numbers(target) == [0, 1, 2, 3]
    await acme.set(workflows=None)
    await target.got(6)
    assert len(await acme.events("limit.exceeded")) >= 1


async def test_the_line_of_deferred_runs_is_bounded(node, acme, target, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING_RUNS", 2)
    policy = f"/v1/projects/{node.workspace.project_id}/policy"
    await node.ok("PUT", policy, {"default": {"workflows": {"async": "1/minute"}}})
    first, second = [await acme.workflow(on_limit="defer") for _ in range(2)]
    answers = [await acme.send(first) for _ in range(4)]
    assert [answer.status for answer in answers] == [202, 202, 202, 429]
    assert answers[3].headers["Retry-After"] == "60"
    await acme.settled()
    await node.ok("DELETE", f"/v1/workflows/{first['id']}")
    assert [(await acme.send(second)).status for _ in range(3)] == [202, 202, 429]
    await node.ok("PUT", policy, {})
    await target.got(3)


@pytest.mark.parametrize(
    ("on_failure", "statuses"),
    [("open", [202, 202]), ("local", [202, 429]), ("closed", [503, 503])],
)
async def test_budgets_follow_on_failure(tmp_path, clock, redis, target, on_failure, statuses):
    redis.kill()
    async with serve(tmp_path, clock, None, redis_url=redis.url, on_failure=on_failure) as node:
        acme = await Customer.of(node, target, workflows={"async": "1/minute"})
        workflow = await acme.workflow()
        assert [(await acme.send(workflow)).status for _ in range(2)] == statuses
        reasons = {202: None, 429: "RATE_LIMITED", 503: "LIMITER_UNAVAILABLE"}
        runs = [(run["reason"], run["metered"]) for run in await acme.settled()]
        assert runs == [(reasons[status], False) for status in statuses]
        if on_failure == "closed":
            run_id = await acme.start(await acme.workflow(on_limit="defer"))
            assert (await acme.run(run_id))["deferred"]
            redis.start()

            async def has_run():
                clock.advance(1_000)
                node.app.state.workflows.dispatcher.worker.wake()
                return (await acme.run(run_id))["status"] == "succeeded"

            await eventually(has_run)
            assert (await acme.run(run_id))["metered"]


async def test_a_failed_commit_starts_nothing_and_never_lets_more_through(node, acme, target):
    await acme.budget("3/minute")
    workflow = await acme.workflow(event_types=["order.paid"])

    def fail(connection, cursor, statement, *_):
        if statement.startswith("UPDATE run_queues"):
            raise ConnectionResetError

    engine = node.database.writer.sync_engine
    event.listen(engine, "before_cursor_execute", fail)
    assert (await acme.send(workflow)).error == (503, "DATABASE_UNAVAILABLE")
    paid = {"tenant_id": acme.id, "type": "order.paid", "data": {}}
    assert (await node.call("POST", "/v1/events", paid)).error == (503, "DATABASE_UNAVAILABLE")
    event.remove(engine, "before_cursor_execute", fail)
    assert (await acme.runs(), await acme.events("order.paid"), target.arrivals) == ([], [], [])
    assert [(await acme.send(workflow)).status for _ in range(2)] == [202, 429]
