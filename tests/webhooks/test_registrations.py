import asyncio
import json

import pytest

from tests.webhooks.vendor import Vendor
from tidegate import TidegateError
from tidegate._server.settings import load_settings


async def test_the_cap_is_exact_across_nodes_active_or_not(vendor, receiver):
    def create(node, **fields):
        body = {"tenant_id": vendor.tenant["id"], "url": receiver.url} | fields
        return node.call("POST", "/v1/webhooks", body)

    async with vendor.peer() as peer:
        nodes = [vendor, peer] * 28
        answers = await asyncio.gather(*(create(each, active=each is peer) for each in nodes))
    refused = [each for each in answers if each.status != 201]
    assert [each.error for each in refused] == [(409, "WEBHOOK_LIMIT_REACHED")] * 6
    assert refused[0].json["details"] == {"limit": 50}
    await vendor.ok("PATCH", f"/v1/tenants/{vendor.tenant['id']}", {"caps": {"webhooks": 51}})
    assert [(await create(vendor)).status for _ in range(2)] == [201, 409]
    await vendor.register(project_id=vendor.workspace.project_id)


async def test_secrets_are_shown_once_and_never_audited(vendor):
    webhook = await vendor.register("/token-one", event_types=["a", "a"])
    assert (webhook["circuit"], webhook["event_types"]) == ("closed", ["a"])
    edit = {"url": f"{vendor.receiver.url}/token-two", "event_types": None}
    assert (await vendor.ok("PATCH", webhook["at"], edit)).items() >= edit.items()
    await vendor.ok("POST", f"{webhook['at']}/rotate-secret")
    listed = await vendor.ok("GET", "/v1/webhooks", params={"tenant_id": vendor.tenant["id"]})
    assert listed["data"] == [await vendor.ok("GET", webhook["at"])]
    await vendor.ok("DELETE", webhook["at"])
    audit = json.dumps(await vendor.ok("GET", "/v1/audit"))
    assert audit.count('"webhook.') == 4
    assert "whsec_" not in audit + json.dumps(listed) and "token-" not in audit


async def test_a_url_is_refused_when_saved_and_when_called(tmp_path, clock, receiver):
    async with Vendor(tmp_path, clock, receiver) as before:
        webhook = await before.register()
        assert "tenant_id" in (await before.call("POST", "/v1/webhooks", {"url": "x"})).bad_fields
    async with Vendor(tmp_path, clock, receiver, before.workspace, outbound_allow="") as vendor:
        for url in (receiver.url, f"http://localhost:{receiver.port}", "mailto:a"):
            body = {"tenant_id": vendor.tenant["id"], "url": url}
            created = await vendor.call("POST", "/v1/webhooks", body)
            edited = await vendor.call("PATCH", webhook["at"], {"url": url})
            assert created.error == edited.error == (400, "URL_NOT_ALLOWED")
        await vendor.publish(tenant_id=before.tenant["id"])
        await vendor.until(webhook, failures=1)
        assert "URL_NOT_ALLOWED" in (await vendor.deliveries(webhook))[0]["attempts"][0]["error"]
    assert receiver.arrivals == []


def test_the_retry_schedule_is_read_as_typed(monkeypatch):
    monkeypatch.setenv("TIDEGATE_WEBHOOK_RETRY_SECONDS", " 0.5, 10 ,")
    assert load_settings().webhook_retry_seconds == (0.5, 10)
    for bad in ("5m", "-1", "nan", "1e99"):
        monkeypatch.setenv("TIDEGATE_WEBHOOK_RETRY_SECONDS", bad)
        with pytest.raises(TidegateError, match="TIDEGATE_WEBHOOK_RETRY_SECONDS"):
            load_settings()
