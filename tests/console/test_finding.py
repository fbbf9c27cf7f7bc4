"""Search, names in place of ids, and the audit log's sentences."""

import re
from urllib.parse import quote

import pytest
from sqlalchemy import update

from tests.console.operators import apply, link, on_both_engines, text_of
from tidegate._core.subjects import UUID_PATTERN
from tidegate._server.console import history
from tidegate._server.features.audit.tables import audit_entries


async def sentences(operator, query=""):
    answer = await operator.get(f"/audit{query}")
    cells = re.findall(rb'class="sentence">(.*?)<details', answer.body, re.S)
    return [text_of(answer._replace(body=re.sub(rb"</?(a|span)\b.*?>", b"", c))) for c in cells]


@on_both_engines
@pytest.mark.shared_node
async def test_whatever_is_pasted_finds_its_tenant_or_run(node, operator, receiver):
    await node.new_key(await node.new_tenant(name="Other"))
    tenant = await node.new_tenant(external_id="cus_42")
    key = await node.new_key(tenant, env="test")
    start, end = key["key"][:12], key["key"][-4:]
    of_another = await operator.read(f"/tenants?search=tg_test_{end}")
    assert "Acme" not in of_another and "by its last four characters" in of_another
    for text in ("cus_42", key["hint"], key["key"], f" ...{end}", end, f"{start}****{end}"):
        found = await operator.read(f"/tenants?search={quote(text)}")
        assert "Acme" in found and "Other" not in found, text
    new = {"tenant_id": tenant["id"], "url": receiver.url, "name": "w", "mode": "async"}
    workflow = await node.ok("POST", "/v1/workflows", new | {"env": "test"})
    run_id = (await node.ok("POST", f"/v1/workflows/{workflow['id']}/runs"))["run_id"]
    for address, page in (
        (f"/tenants?search={tenant['id'].upper()}", f"live/tenants/{tenant['id']}"),
        (f"/tenants?search={key['id']}", f"test/tenants/{tenant['id']}#keys"),
        (f"/tenants?search={run_id}", f"test/monitor/runs/{run_id}"),
        (f"/monitor?tenant=+{run_id}", f"test/monitor/runs/{run_id}"),
    ):
        assert (await operator.get(address)).headers["Location"].endswith(page)
    node.workspace = await node.new_workspace()
    theirs = await node.new_tenant(name="Theirs")
    assert "No tenant matches" in await operator.read(f"/tenants?search={theirs['id']}")
    assert (await operator.get(f"/audit?tenant_id={theirs['id']}")).status == 404


@pytest.mark.shared_node
async def test_namesakes_are_told_apart_even_when_only_one_is_shown(node, operator):
    first, second = await node.new_tenant(external_id="eu"), await node.new_tenant()
    await node.new_tenant(name="Alone")
    text = await operator.read("/tenants")
    assert "Acme (eu)" in text and f"Acme (id {second['id'][:8]})" in text and "Alone (" not in text
    keys = [await node.new_key(first, name="Shop") for _ in range(2)]
    await node.verify(keys[0])
    assert "Acme (eu)" in await operator.read()
    assert f"Key Shop ({keys[0]['hint']}) 1 of" in await operator.read(f"/tenants/{first['id']}")


@pytest.mark.shared_node
async def test_a_key_shows_its_permissions_metadata_and_origin(node, operator):
    tenant = await node.new_tenant()
    page = f"/tenants/{tenant['id']}"
    typed = {"name": "Shop", "permissions": "read, write", "metadata": '{"team": "é"}'}
    assert "Shop" in text_of(await (await operator.tab(page, "new-key")).send(typed))
    old = {"hash": "ab" * 32, "tenant_id": tenant["id"], "permissions": []}
    await node.ok("POST", "/v1/keys/import", {"project_id": tenant["project_id"], "keys": [old]})
    text = await operator.read(page)
    assert '{"team": "é"} The tenant\'s read, write' in text and "Unnamed Imported" in text
    before = (await node.ok("GET", "/v1/keys"))["data"]
    assert "Acme" in await operator.read(f"/tenants?search={quote(before[1]['hint'])}")
    for key in before:
        await (await operator.tab(page, f"edit-{key['id']}")).send({"name": "New"})
    assert (await node.ok("GET", "/v1/keys"))["data"] == [key | {"name": "New"} for key in before]


@on_both_engines
@pytest.mark.shared_node
async def test_the_audit_log_reads_as_sentences_with_names(node, operator, receiver):
    await operator.submit(f"/projects/{node.workspace.project_id}/rename", {"name": "Billing API"})
    for rate in ("100/hour", "77/hour"):
        await apply(node, {"plans": {"trial": {"limits": rate}}})
    await node.new_tenant(name="Other")
    key = await node.new_key(name="Shop")
    tenant = f"/v1/tenants/{key['tenant_id']}"
    await node.ok("PATCH", tenant, {"plan": "trial", "disabled": True})
    await node.ok("POST", f"/v1/keys/{key['id']}/rotate", {"grace_seconds": 3600})
    await node.ok("POST", f"{tenant}/reset", {"key_id": key["id"]})
    new = {"tenant_id": key["tenant_id"], "url": f"{receiver.url}/in?token=hush"}
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await node.ok("PATCH", f"/v1/webhooks/{webhook['id']}", {"active": False})
    await node.ok("DELETE", tenant)

    every = await sentences(operator)
    assert "Billing API: plans.trial.limits, 100/hour to 77/hour." in every
    assert "Acme (deleted): disabled; plan, default to trial." in every
    assert "Acme (deleted): the live key Shop (deleted) was rotated, with a grace of 1 h." in every
    assert every[0] == "The tenant Acme (deleted) was deleted." and every[1].endswith(": paused.")
    assert not re.search(f"{UUID_PATTERN}|hush", " ".join(every))
    assert await sentences(operator, "?search=BILLING+77/hour") == [e for e in every if "77/" in e]
    assert await sentences(operator, "?search=acme") == every[:8]
    assert await sentences(operator, "?kind=key") == [e for e in every if "live key" in e]
    assert len(await sentences(operator, "?tenant=Other")) == 1
    assert len(await sentences(operator, "?by=cli")) == 3


async def test_a_search_that_stops_early_says_so_and_goes_on(node, operator, monkeypatch):
    monkeypatch.setattr(history, "SEARCHED_AUDIT_ENTRIES", 2)
    monkeypatch.setattr(history, "_ENTRIES_PER_READ", 2)
    for name in ("Oak", "Elm", "Ash"):
        await node.new_tenant(name=name)
    first = await operator.get("/audit?search=oak")
    assert "Found 0 entries among 2" in text_of(first)
    assert "The tenant Oak was created" in await operator.read(link(first, "Next page"))


async def test_verifying_finds_an_entry_that_was_changed(node, operator):
    await node.new_key()
    assert "The chain is intact. 5 entries verified" in text_of(await operator.post("/audit"))
    change = update(audit_entries).filter_by(workspace_id=node.workspace.workspace_id, sequence=4)
    async with node.database.write() as connection:
        await connection.execute(change.values(details="{", at="never", target_id="nobody"))
    assert "The chain breaks at entry 4" in text_of(await operator.post("/audit"))
