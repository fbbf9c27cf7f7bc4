import asyncio
import hashlib
import json

from tidegate._server.features.audit import service
from tidegate._server.features.audit.tables import audit_entries


async def test_concurrent_changes_make_one_chain_in_the_documented_format(node, other):
    await asyncio.gather(*(each.new_tenant(name="Æ 🌊") for each in [node, other] * 5))
    entries = (await node.ok("GET", "/v1/audit"))["data"]
    made = ["workspace.created", "project.created", "secret_key.created"]
    assert [entry["action"] for entry in entries] == made + ["tenant.created"] * 10
    head = None
    for entry in entries:
        *hashed, stored = entry.values()
        text = json.dumps(
            [head, *hashed], separators=(",", ":"), sort_keys=True, ensure_ascii=False
        )
        head = hashlib.sha256(text.encode()).hexdigest()
        assert head == stored
    result = await other.ok("GET", "/v1/audit/verify")
    assert result == {"ok": True, "entries": 13, "head": head, "first_bad": None}


async def test_a_failing_hook_undoes_the_change_and_its_entries(node, project):
    async def fail(change, entry):
        raise RuntimeError

    paths = ("/v1/audit", "/v1/tenants", f"{project}/feed")
    before = [await node.ok("GET", path) for path in paths]
    node.app.state.changes.on("tenant.created", fail)
    body = {"project_id": node.workspace.project_id, "name": "a"}
    assert (await node.call("POST", "/v1/tenants", body)).error == (500, "INTERNAL")
    assert [await node.ok("GET", path) for path in paths] == before


async def test_verifying_finds_a_changed_reordered_removed_or_cut_entry(node, monkeypatch):
    monkeypatch.setattr(service, "_ENTRIES_PER_READ", 2)
    for _ in range(6):
        await node.new_tenant()
    head = (await node.ok("GET", "/v1/audit/verify"))["head"]
    assert (await node.ok("GET", "/v1/audit/verify", params={"head": head}))["ok"]

    async def first_bad(*edits, **params):
        async with node.database.write() as connection:
            for sequence, values in edits:
                edit = audit_entries.update().values(values) if values else audit_entries.delete()
                own = edit.filter_by(workspace_id=node.workspace.workspace_id, sequence=sequence)
                await connection.execute(own)
        result = await node.ok("GET", "/v1/audit/verify", params=params)
        assert result["ok"] == (result["first_bad"] is None)
        return result["first_bad"]

    assert await first_bad((9, None)) is None
    assert await first_bad(head=head) == 9
    assert await first_bad((8, {"actor": "cli"})) == 8
    assert await first_bad((7, {"details": "{"})) == 7
    assert await first_bad((5, {"sequence": 99}), (6, {"sequence": 5}), (99, {"sequence": 6})) == 5
    assert await first_bad((3, None)) == 3
