from sqlalchemy import func, select

from tests.workflows.customer import Customer
from tidegate._server.features.workflows import removal, service, tables

DAY = 86_400_000


async def row_counts(node):
    names = ("workflows", "deleted_workflows", "run_queues", "runs", "run_refusals")
    async with node.database.read() as connection:
        counts = (select(func.count()).select_from(getattr(tables, name)) for name in names)
        return [await connection.scalar(count) for count in counts]


async def test_workflows_are_checked_edited_and_audited(node, acme, monkeypatch):
    for bad in (
        {"schedule": "61 * * * *"},
        {"schedule": "* 2 * 3 0L", "timezone": "Europe/Berlin"},
        {"timezone": "Mars/Olympus"},
        {"timezone": "../UTC"},
        {"mode": "soon"},
        {"on_limit": "drop"},
        {"event_types": ["a b"]},
    ):
        (place,) = (await node.call("POST", "/v1/workflows", acme.fields(**bad))).bad_fields
        assert place.partition(".")[0] in bad
    not_http = await node.call("POST", "/v1/workflows", acme.fields(url="ftp://127.0.0.1/"))
    assert not_http.error == (400, "URL_NOT_ALLOWED")

    workflow = await acme.workflow("/private-path", schedule="0 9 * * *", on_limit=None)
    path = f"/v1/workflows/{workflow['id']}"
    edited = await node.ok("PATCH", path, {"timezone": "Europe/Berlin", "mode": "sync"})
    assert edited["next_run_at"] == "2100-01-01T08:00:00Z"
    assert edited["run_url"] == f"{node.url}/runflow/run/sync/{workflow['id']}"
    assert await acme.listed("/v1/workflows") == [edited] == [await node.ok("GET", path)]
    monkeypatch.setattr(service, "MAX_WORKFLOWS_PER_TENANT", 1)
    assert (await node.call("POST", "/v1/workflows", acme.fields())).error == (409, "CONFLICT")
    await node.ok("DELETE", path)
    audit = await node.call("GET", "/v1/audit")
    assert {f"workflow.{what}" for what in ("created", "updated", "deleted")} <= {
        entry["action"] for entry in audit.json["data"]
    }
    assert b"private-path" not in audit.body


async def test_runs_are_listed_newest_first_and_filtered(node, acme, target, clock):
    async def ids(**query):
        return [run["id"] for run in (await node.ok("GET", "/v1/runs", params=query))["data"]]

    project = await node.ok("POST", "/v1/projects", {"name": "other"})
    other = await Customer.of(node, target, project_id=project["id"])
    target.answers["/bad"] = 400
    good, bad = await acme.workflow(), await acme.workflow("/bad")
    text = "a" + "é" * 1_000
    a, b = await acme.start(good, data=text), await acme.start(bad)
    clock.advance(1_000)
    c = (await node.ok("POST", f"/v1/workflows/{good['id']}/runs", {"n": 1}))["run_id"]
    d = await other.start(await other.workflow())
    first, _, manual = await acme.settled()
    assert (first["input"], first["input_truncated"]) == (text[:512], True)
    assert (first["workflow_name"], first["tenant_name"]) == ("Orders", "Acme")
    assert ((await acme.run(a))["input"], manual["input"]) == (text, '{"n": 1}')

    assert await ids() == [d, c, b, a]
    assert await ids(project_id=project["id"]) == [d]
    assert await ids(workflow_id=good["id"], status="succeeded") == [c, a]
    assert await ids(workflow_id=bad["id"], status="failed") == await ids(status="failed") == [b]
    assert (
        await ids(source="manual")
        == await ids(tenant_id=acme.id, since=manual["created_at"])
        == [c]
    )
    assert await ids(tenant_id=other.id, workflow_id=good["id"]) == await ids(env="test") == []
    page = await node.call("GET", "/v1/runs?limit=3&totalCount=true")
    assert (page.headers["X-List-Truncated"], page.json["meta"]["totalCount"]) == ("runs", 4)
    assert await ids(cursor=page.json["meta"]["nextCursor"]) == [a]


async def test_retention_and_deletion_leave_only_what_is_needed(node, acme, clock, monkeypatch):
    monkeypatch.setattr(removal, "_RUNS_PER_STEP", 1)
    prune = node.app.state.workflows.prune
    await acme.budget("1/month")
    workflow, patient = await acme.workflow(), await acme.workflow(on_limit="defer")
    assert [(await acme.send(workflow)).status for _ in range(2)] == [202, 429]
    waiting = await acme.start(patient)
    await acme.settled()
    clock.advance(7 * DAY)
    await prune()
    assert len(await acme.runs()) == 3
    clock.advance(1)
    await prune()
    assert [run["id"] for run in await acme.runs()] == [waiting]
    assert await row_counts(node) == [2, 0, 1, 1, 0]

    other = await Customer.of(node, acme.target)
    await other.start(await other.workflow(schedule="@daily"))
    await acme.send(workflow)
    await node.ok("DELETE", f"/v1/tenants/{acme.id}")
    assert (await node.call("GET", f"/v1/runs/{waiting}")).status == 404
    assert (await node.call("POST", f"/v1/runs/{waiting}/retry")).status == 404
    by_token = workflow["run_url"].removeprefix(node.url)
    assert (await node.call("POST", by_token, key=None)).status == 404
    await prune()
    assert await row_counts(node) == [1, 0, 1, 1, 0]
    await other.settled()
    await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
    await prune()
    assert await row_counts(node) == [0] * 5
