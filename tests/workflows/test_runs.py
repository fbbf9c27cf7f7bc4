import asyncio
import gzip
from datetime import datetime

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from tests.support.processes import free_port
from tests.workflows.customer import MINUTE, Customer, serve
from tidegate._server.features.workflows import sync_runs
from tidegate._server.features.workflows.run_request import MAX_INPUT_BYTES

NOT_TEXT = b'\xff\x00{"b": 1,  "a": 2}\r\n'


def replying(body=b"", status=200, **headers):
    async def answer(_):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(body=body, status=status, headers=named)

    return answer


def signature(secret, arrival):
    at = datetime.fromtimestamp(int(arrival.headers["webhook-timestamp"])).astimezone()
    return Webhook(secret).sign(arrival.headers["webhook-id"], at, arrival.body)


async def test_the_target_gets_the_body_and_its_labels_unchanged_and_signed(acme, target):
    for mode in ("sync", "async"):
        workflow = await acme.workflow(f"/{mode}", mode=mode)
        labels = {"Content-Type": "application/x-thing; v=2", "Cookie": "a=b"}
        answer = await acme.send(workflow, data=NOT_TEXT, headers=labels)
        (arrival,) = await target.got(1, f"/{mode}")
        assert (arrival.body, arrival.headers["Content-Type"]) == (NOT_TEXT, labels["Content-Type"])
        assert not {"Cookie", "Authorization"} & set(arrival.headers)
        assert arrival.headers["webhook-id"] == answer.headers["X-Run-Id"]
        assert arrival.headers["webhook-signature"] == signature(workflow["secret"], arrival)
        run = await acme.ended(answer.headers["X-Run-Id"])
        assert (run["status"], run["source"], run["reason"]) == ("succeeded", "webhook", None)
        assert (run["input_encoding"], run["input_bytes"]) == ("base64", len(NOT_TEXT))

        zipped = gzip.compress(b"hello")
        await acme.send(workflow, data=zipped, headers={"Content-Encoding": "gzip"})
        assert (await target.got(2, f"/{mode}"))[1].body == b"hello"  # The receiver inflates it.
        mislabelled = await acme.send(workflow, data=b"a", headers={"Content-Type": "a" * 501})
        assert "Content-Type" in mislabelled.bad_fields

    async def chunks():
        yield bytes(MAX_INPUT_BYTES + 1)

    assert (await acme.send(workflow, data=chunks())).error == (413, "REQUEST_BODY_TOO_LARGE")
    assert len(await acme.runs()) == 4


async def test_a_sync_run_answers_as_its_target_does(acme, target):
    workflow = await acme.workflow(mode="sync")
    page = "é".encode() * 3_000
    target.answers["/"] = replying(page, 418, Content_Type="text/html", Set_Cookie="a=b")
    answer = await acme.send(workflow, {})
    assert (answer.status, answer.body, answer.headers["Content-Type"]) == (418, page, "text/html")
    assert answer.headers["Content-Security-Policy"] == "sandbox"
    assert answer.headers["X-RateLimit-Remaining"] == "29"
    assert "Set-Cookie" not in answer.headers
    run = await acme.run(answer.headers["X-Run-Id"])
    assert (run["status"], run["reason"]) == ("failed", "TARGET_ERROR")
    assert (run["output"], run["output_truncated"]) == ("é" * 1_024, True)
    for status in (204, 302):
        target.answers["/"] = replying(status=status, Location="/elsewhere")
        assert (await acme.send(workflow, {})).status == status
    assert not target.at("/elsewhere")


async def test_a_sync_target_that_is_down_slow_or_too_long(
    tmp_path, clock, database_url, target, monkeypatch
):
    monkeypatch.setattr(sync_runs, "MAX_SYNC_REPLY_BYTES", 10)
    target.answers["/long"] = replying(bytes(11))
    async with serve(tmp_path, clock, database_url) as node:
        acme = await Customer.of(node, target)
        down = await acme.workflow(mode="sync", url=f"http://127.0.0.1:{free_port()}")
        for workflow in (down, await acme.workflow("/long", mode="sync")):
            answer = await acme.send(workflow, {})
            assert answer.error == (502, "WORKFLOW_UNREACHABLE")
            assert (await acme.run(answer.json["details"]["runId"]))["status"] == "failed"
        target.hold("/slow")
        node.app.state.workflows.sync_runs._seconds = 0.05
        answer = await acme.send(await acme.workflow("/slow", mode="sync"), {})
        assert answer.error == (504, "WORKFLOW_TIMED_OUT")
        assert answer.headers["X-RateLimit-Remaining"] == "27"
        assert (await acme.run(answer.headers["X-Run-Id"]))["reason"] == "WORKFLOW_TIMED_OUT"
        assert len(await acme.events("run.failed")) == 3


async def test_sync_calls_of_a_tenant_are_bounded(acme, target, monkeypatch):
    monkeypatch.setattr(sync_runs, "MAX_SYNC_CALLS", 2)
    workflow, released = await acme.workflow(mode="sync"), target.hold()
    sending = asyncio.gather(*(acme.send(workflow, {}) for _ in range(5)))
    await target.got(2)
    other = await Customer.of(acme.node, target)
    assert (await other.send(await other.workflow("/other", mode="sync"), {})).status == 200
    assert len(target.at()) == 2
    released.set()
    assert [answer.status for answer in await sending] == [200] * 5


async def test_failures_are_retried_under_one_id_and_then_by_hand(
    tmp_path, clock, database_url, target
):
    async with serve(tmp_path, clock, database_url, run_retry_seconds="5") as node:
        acme, target.answers["/"] = await Customer.of(node, target), 503
        run_id = await acme.start(await acme.workflow(), {"n": 1})
        assert (await acme.when(run_id, "next_attempt_at"))["status"] == "queued"
        assert (await node.call("POST", f"/v1/runs/{run_id}/retry")).error == (409, "CONFLICT")
        clock.advance(MINUTE)
        node.app.state.workflows.dispatcher.worker.wake()
        run = await acme.ended(run_id)
        assert (run["status"], run["reason"]) == ("failed", "TARGET_ERROR")
        (event,) = await acme.events("run.failed")
        assert (event["run_id"], event["reason"]) == (run_id, "TARGET_ERROR")

        released = target.hold()
        retries = [node.call("POST", f"/v1/runs/{run_id}/retry") for _ in range(3)]
        assert sorted(each.status for each in await asyncio.gather(*retries)) == [202, 409, 409]
        released.set()
        run = await acme.ended(run_id)
        assert [each["status"] for each in run["attempts"]] == [503, 503, 200]
        assert (run["status"], run["reason"]) == ("succeeded", None)
        assert {each.headers["webhook-id"] for each in target.at()} == {run_id}

        target.answers["/"] = 400  # The same request would be refused again.
        run = await acme.ended(await acme.start(await acme.workflow()))
        assert (run["status"], len(run["attempts"])) == ("failed", 1)


async def test_who_may_call_a_run_url(node, acme, target, clock):
    workflow, stranger = await acme.workflow(), await Customer.of(node, target)
    test_key = await node.new_key({"id": acme.id}, env="test")
    revoked = await node.new_key({"id": acme.id})
    await node.ok("DELETE", f"/v1/keys/{revoked['id']}")
    for key, error in (
        (None, (401, "API_KEY_MISSING")),
        (node.workspace.secret_key, (401, "API_KEY_INVALID")),
        (test_key["key"], (401, "API_KEY_INVALID")),
        (revoked["key"], (401, "API_KEY_REVOKED")),
        (stranger.key, (404, "NOT_FOUND")),
    ):
        assert (await acme.send(workflow, key=key)).error == error
    for wrong in ({"mode": "sync"}, {"id": acme.id}, {"id": "nonsense"}):
        assert (await acme.send(workflow | wrong)).error == (404, "NOT_FOUND")
    answer = await acme.send(workflow, key=None, headers={"X-API-Key": acme.key})
    assert (answer.status, answer.headers["X-RateLimit-Remaining"]) == (202, "299")
    assert (await node.verify({"key": acme.key}))["verdict"]["limits"][0]["remaining"] == 999
    await acme.set(disabled=True)
    by_token = workflow["run_url"].removeprefix(node.url)
    for answer in (await acme.send(workflow), await node.call("POST", by_token, key=None)):
        assert answer.error == (403, "TENANT_DISABLED")


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_a_run_takes_no_audit_entry_and_no_key_look_up(node, acme, mode):
    workflow = await acme.workflow(mode=mode)
    await acme.send(workflow)
    before = await node.ok("GET", "/v1/audit/verify")
    with node.recording_sql() as statements:
        assert (await acme.send(workflow)).status < 300
    assert any("INSERT INTO runs" in each for each in statements)
    assert not [each for each in statements if "advisory" in each or "api_keys" in each]
    assert await node.ok("GET", "/v1/audit/verify") == before


async def test_a_token_and_a_secret_can_be_rotated(pair, target, clock, caplog):
    caplog.set_level("INFO")
    first, second = pair
    acme = await Customer.of(first, target)
    workflow = await acme.workflow()
    path, old_url = f"/v1/workflows/{workflow['id']}", workflow["run_url"].removeprefix(first.url)
    assert (await second.call("POST", old_url, key=None)).status == 202
    new_url = (await first.ok("POST", f"{path}/rotate-token"))["run_url"].removeprefix(first.url)
    for url in (old_url, new_url[:-1]):
        assert (await second.call("POST", url, key=None)).error == (401, "API_KEY_INVALID")
    await acme.settled()
    secret = (await first.ok("POST", f"{path}/rotate-secret"))["secret"]
    assert (await second.call("POST", new_url, key=None)).status == 202
    arrival = (await target.got(2))[1]
    both = [signature(each, arrival) for each in (secret, workflow["secret"])]
    assert arrival.headers["webhook-signature"].split() == both

    async with first.database.read() as connection:
        stored = (await connection.exec_driver_sql("SELECT * FROM workflows")).all()
    shown = [await first.ok("GET", each) for each in (path, "/v1/audit", "/v1/runs")]
    everything = f"{[tuple(row) for row in stored]} {shown} {caplog.text} {target.arrivals}"
    assert not [url for url in (old_url, new_url) if url.partition("=")[2] in everything]
