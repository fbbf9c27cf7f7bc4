import asyncio
from datetime import datetime

import pytest
from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.processes import eventually
from tests.webhooks.vendor import Vendor
from tidegate._counters.clock import now_ms
from tidegate._server.features.webhooks import delivery
from tidegate._server.running import bind


def statuses(delivery):
    return [attempt["status"] for attempt in delivery["attempts"]]


async def test_an_event_arrives_signed_also_during_a_rotation(vendor, receiver, clock):
    webhook = await vendor.register()
    clock.ms = now_ms() - 86_400_000 + 1_000  # The package checks timestamps by the real clock.
    rotated = await vendor.ok("POST", f"{webhook['at']}/rotate-secret")
    clock.advance(86_400_000 - 1)
    event_id = await vendor.publish(data={"total": 1.5, "note": "é\u0000\u2028"})
    (first,) = await receiver.got(1)
    for secret in (webhook["secret"], rotated["secret"]):
        body = Webhook(secret).verify(first.body, dict(first.headers))
    assert list(body) == ["id", "type", "timestamp", "tenant_id", "env", "data"]
    assert body["id"] == first.headers["webhook-id"] == event_id
    assert body["data"] == {"total": 1.5, "note": "é\u0000\u2028"}
    assert await vendor.ledger() == [body | {"project_id": vendor.workspace.project_id}]

    clock.advance(1)
    await vendor.publish()
    _, second = await receiver.got(2)
    Webhook(rotated["secret"]).verify(second.body, dict(second.headers))
    with pytest.raises(WebhookVerificationError):
        Webhook(webhook["secret"]).verify(second.body, dict(second.headers))


async def test_a_registration_gets_only_its_own_events(vendor, receiver):
    stranger = await vendor.new_tenant()
    elsewhere = await vendor.ok("POST", "/v1/projects", {"name": "other"})
    expected = [
        (await vendor.register("/all"), [1, 2]),
        (await vendor.register("/typed", event_types=["order.sent"]), [2]),
        (await vendor.register("/test", env="test"), [3]),
        (await vendor.register("/project", project_id=vendor.workspace.project_id), [1, 2, 4]),
        (await vendor.register("/elsewhere", project_id=elsewhere["id"]), []),
        (await vendor.register("/off", active=False), []),
    ]
    await vendor.new_key(vendor.tenant)
    await vendor.publish(data=1)
    await vendor.publish(data=2, type="order.sent")
    await vendor.publish(data=3, env="test")
    await vendor.publish(data=4, tenant_id=stranger["id"])
    for webhook, data in expected:
        await vendor.until(webhook, pending=0, last_sequence=len(data))
        arrivals = receiver.at(webhook["url"].removeprefix(receiver.url))
        assert [(each.sequence, each.json["data"]) for each in arrivals] == [*enumerate(data, 1)]


async def test_retries_run_out_then_the_backlog_is_skipped_and_redelivered(vendor, receiver, clock):
    async def refuse(_):
        return web.Response(status=403, body=b"no\x00\xff" + b"x" * 5_000)

    receiver.answers["/"] = refuse
    webhook = await vendor.register()
    await vendor.register("/ops", event_types=["webhook.circuit_opened"])
    ids = [await vendor.publish() for _ in range(3)]
    for failures, delay in ((1, 5), (2, 300)):
        waiting = await vendor.until(webhook, failures=failures)
        wait = datetime.fromisoformat(waiting["next_attempt_at"]).timestamp() - clock.ms / 1000
        assert delay <= round(wait, 3) <= delay * 1.1
        vendor.let_pass(wait - 0.002)
        ids.append(await vendor.publish())
        assert receiver.sequences() == [1] * failures
        vendor.let_pass(0.002)
    await vendor.until(webhook, circuit="open", next_attempt_at=None)
    (opened,) = await receiver.got(1, "/ops")
    assert opened.json["data"].items() >= {"webhook_id": webhook["id"], "status": 403}.items()
    ids.append(await vendor.publish())
    first, *rest = await vendor.deliveries(webhook)
    assert statuses(first) == [403] * 3 and not any(each["attempts"] for each in rest)
    assert first["attempts"][0]["response"] == "no\x00\ufffd" + "x" * 1_020
    assert first["attempts"][0]["truncated"]
    assert len({each.headers["webhook-signature"] for each in receiver.at()}) == 3

    receiver.answers.clear()
    for sequence in (1, 3, 3):
        await vendor.ok("POST", f"{webhook['at']}/deliveries/{sequence}/skip")
    await vendor.until(webhook, circuit="open", pending=4)
    answer = await vendor.call("POST", f"{webhook['at']}/redeliver")
    assert (answer.status, answer.json) == (202, {"from_sequence": 2, "pending": 4})
    await vendor.until(webhook, circuit="closed", pending=0)
    assert receiver.sequences() == [1, 1, 1, 2, 4, 5, 6]
    assert [each["sequence"] for each in await vendor.deliveries(webhook, status="skipped")] == [
        1,
        3,
    ]
    for sequence, status in ((2, 409), (7, 404), (10**30, 404)):
        skip = f"{webhook['at']}/deliveries/{sequence}/skip"
        assert (await vendor.call("POST", skip)).status == status

    await vendor.ok("POST", f"{webhook['at']}/redeliver", {"from_sequence": 3})
    await vendor.until(webhook, pending=0)
    assert [each.headers["webhook-id"] for each in receiver.at()[7:]] == ids[2:]
    too_far = await vendor.call("POST", f"{webhook['at']}/redeliver", {"from_sequence": 8})
    assert "from_sequence" in too_far.bad_fields


async def test_gone_opens_the_circuit_and_a_new_url_gets_the_backlog(vendor, receiver):
    receiver.answers["/"] = 410
    webhook = await vendor.register()
    for _ in range(2):
        await vendor.publish()
    await vendor.until(webhook, circuit="open", failures=1)
    assert len((await vendor.ok("GET", "/v1/webhooks?circuit=open"))["data"]) == 1
    await vendor.ok("PATCH", webhook["at"], {"url": f" {receiver.url}/new\n"})
    await vendor.ok("POST", f"{webhook['at']}/redeliver", {"from_sequence": 2})
    await vendor.until(webhook, pending=0)
    assert (receiver.sequences(), receiver.sequences("/new")) == ([1], [1, 2])


async def test_a_closed_port_is_recorded_until_the_circuit_opens(vendor):
    with bind("127.0.0.1", 0) as not_listening:
        webhook = await vendor.register(url=f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        await vendor.publish()
        for failures in (1, 2):
            await vendor.until(webhook, failures=failures)
            vendor.let_pass(330)
        await vendor.until(webhook, circuit="open")
    (delivery,) = await vendor.deliveries(webhook)
    assert statuses(delivery) == [None] * 3
    assert all("Connection refused" in each["error"] for each in delivery["attempts"])


async def test_changes_during_an_attempt_keep_the_order(vendor, receiver):
    webhook, prompt = await vendor.register(), await vendor.register("/prompt")
    released = receiver.hold(status=410)
    for _ in range(3):
        await vendor.publish()
    await receiver.got(1)
    await vendor.until(prompt, pending=0)  # The one that hangs delays no other.
    await vendor.ok("POST", f"{webhook['at']}/deliveries/1/skip")
    assert receiver.sequences() == [1]
    first_released, released = released, receiver.hold()
    first_released.set()
    await receiver.got(2)  # The skipped one's 410 opened nothing.
    await vendor.ok("PATCH", webhook["at"], {"active": False})
    released.set()
    await vendor.until(webhook, pending=1)
    assert (await vendor.call("POST", f"{webhook['at']}/redeliver")).status == 409
    assert receiver.sequences() == [1, 2]
    await vendor.ok("PATCH", webhook["at"], {"active": True})
    await vendor.until(webhook, pending=0)
    assert [statuses(each) for each in await vendor.deliveries(webhook)] == [[410], [200], [200]]


@pytest.mark.slow
async def test_two_nodes_number_and_send_concurrent_events_in_the_ledgers_order(vendor, receiver):
    webhooks = [await vendor.register("/0")]
    webhooks.append(await vendor.register("/1", project_id=vendor.workspace.project_id))
    followed, cursor = [], ""

    async def follow():
        nonlocal cursor
        page = await vendor.ok("GET", "/v1/events", params={"cursor": cursor, "limit": 7})
        followed.extend(each["id"] for each in page["data"])
        cursor = page["meta"]["resumeCursor"]
        return len(followed) >= 80

    async def publish_ten(node):
        return [await node.publish() for _ in range(10)]

    async with vendor.peer() as peer:
        *tens, _ = await asyncio.gather(*map(publish_ten, [vendor, peer] * 4), eventually(follow))
        for webhook in webhooks:
            await vendor.until(webhook, pending=0)
    assert sorted(followed) == sorted(each for ten in tens for each in ten)
    for path in ("/0", "/1"):
        arrived = [(each.sequence, each.json["id"]) for each in receiver.at(path)]
        assert arrived == list(enumerate(followed, 1))


async def test_when_places_are_short_backlogs_take_turns(
    tmp_path, clock, receiver, database_url, monkeypatch
):
    monkeypatch.setattr(delivery, "MAX_CONCURRENT_DELIVERIES", 1)
    turns = asyncio.Semaphore(0)

    async def slowly(_):
        await turns.acquire()
        clock.advance(1)
        return web.Response()

    receiver.answers["/long"] = slowly
    async with Vendor(tmp_path, clock, receiver, database_url=database_url) as vendor:
        await vendor.register("/long", event_types=["long"])
        await vendor.register("/short", event_types=["short"])
        for kind in ("long", "long", "long", "short"):
            await vendor.publish(type=kind)
            await receiver.got(1, "/long")
        await eventually(lambda: vendor.app.state.delivery_worker.worker.should_yield)
        turns.release()
        await receiver.got(1, "/short")
        assert [each.path for each in receiver.arrivals[:2]] == ["/long", "/short"]
        turns.release()
        turns.release()
        await receiver.got(3, "/long")
