from tests.console.operators import link, text_of
from tests.support.processes import eventually


async def test_skipping_a_bad_delivery_lets_the_rest_through(node, operator, receiver):
    assert "No live webhooks yet" in await operator.read("/webhooks")
    tenant_id = (await node.new_tenant())["id"]
    new = {"tenant_id": tenant_id, "url": f"{receiver.url}/hooks?token=hush"}
    page = f"/webhooks/{(await node.ok('POST', '/v1/webhooks', new))['id']}"
    receiver.answers["/hooks"] = 422
    for _ in range(3):
        await node.ok("POST", "/v1/events", {"tenant_id": tenant_id, "type": "a.b", "data": {}})

    async def is_open():
        return "The circuit is open" in await operator.read(page)

    await eventually(is_open)
    text = await operator.read(page)
    assert "3 deliveries in the backlog. Delivery 1 failed: HTTP 422" in text
    assert "2 attempts" in text and "hush" not in text
    assert "/hooks 3 waiting Acme" in await operator.read()
    assert "No circuit is closed" in await operator.read("/webhooks?circuit=closed")

    receiver.answers.clear()
    await operator.submit(f"{page}/deliveries/1/skip")
    refused = await operator.post(f"{page}/redeliver", {"from_sequence": "9"})
    assert refused.status == 400 and "The last delivery is 3" in text_of(refused)
    await operator.submit(f"{page}/redeliver", {"from_sequence": ""})
    await receiver.got(4, "/hooks")
    assert receiver.sequences("/hooks") == [1, 1, 2, 3]


async def test_a_tenants_page_tells_of_refused_runs_once_the_budget_is_back(
    node, operator, receiver, clock
):
    tenant = await node.new_tenant(workflows={"sync": "1/minute", "async": "1/minute"})
    page, new = f"/tenants/{tenant['id']}", {"tenant_id": tenant["id"], "url": receiver.url}
    for mode, calls in (("sync", 3), ("async", 2)):
        workflow = await node.ok("POST", "/v1/workflows", new | {"name": mode, "mode": mode})
        answers = [await node.call("POST", workflow["run_url"], {}) for _ in range(calls)]
        assert answers[-1].status == 429
    clock.advance(20 * 60_000)
    told = "from 1 Jan 2100, 00:00:00 UTC : 2 sync runs and 1 async run ."
    assert told in await operator.read(page)
    for elsewhere in (f"{page}?period=15m", operator.home[:-4] + "test" + page):
        assert "runs were refused" not in await operator.read(elsewhere)


async def test_manual_runs_spend_the_budget_and_are_filtered(node, operator, receiver, clock):
    assert "No live runs yet" in await operator.read("/monitor")
    actions = {}
    for name in ("Oak", "Oakley"):
        tenant = await node.new_tenant(name=name, workflows={"async": "1/minute"})
        new = {"tenant_id": tenant["id"], "name": f"{name}-sync", "url": receiver.url}
        workflow = await node.ok("POST", "/v1/workflows", new | {"mode": "async"})
        actions[name] = f"/monitor/workflows/{workflow['id']}/runs"

    assert (await operator.post(actions["Oak"], {"input": "{oops"})).status == 400
    await operator.submit(actions["Oak"], {"input": '{"a": "é"}'})
    assert (await receiver.got(1))[0].json == {"a": "é"}
    refused = await operator.post(actions["Oak"])
    assert refused.status == 429 and "It has room again in 60 s" in text_of(refused)
    clock.advance(1_000)
    await operator.submit(actions["Oakley"])

    text = await operator.read("/monitor")
    assert text.index("Oakley-sync") < text.index("Oak-sync Oak Manual Failed RATE_LIMITED")
    assert "Oak-sync RATE_LIMITED Oak" in await operator.read()
    assert "Oak-sync" not in await operator.read("/monitor?tenant=oakley")
    assert "No run matches" in await operator.read("/monitor?source=schedule")
    failed = await operator.get(
        link(await operator.get("/monitor?tenant=oak&status=failed"), "Oak")
    )
    assert "1 run" in text_of(failed)

    retry = link(failed, "Oak-sync") + "/retry"
    assert "Not retried. The tenant's budget is spent" in text_of(await operator.post(retry))
    clock.advance(60_000)
    await operator.submit(retry)
    await receiver.got(3)


async def test_a_misspelled_event_type_is_pointed_out(node, operator, receiver):
    new = {"tenant_id": (await node.new_tenant())["id"], "url": receiver.url}
    new["event_types"] = ["invoice.paid", "limit.exceded"]
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await node.ok("POST", "/v1/workflows", new | {"name": "a", "mode": "async"})
    for page in ("/webhooks", f"/webhooks/{webhook['id']}", "/monitor/workflows"):
        assert "Did you mean limit.exceeded?" in await operator.read(page)
