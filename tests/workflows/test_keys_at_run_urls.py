import hashlib

from tests.support.processes import eventually


async def test_an_imported_key_starts_runs_unless_it_lacks_the_permission(node, acme):
    held = {"old": None, "runner": ["runs"], "reader": ["read"]}
    keys = [
        {"hash": hashlib.sha512(key.encode()).hexdigest(), "tenant_id": acme.id, "name": key}
        | {"permissions": permissions}
        for key, permissions in held.items()
    ]
    await node.ok(
        "POST", "/v1/keys/import", {"project_id": node.workspace.project_id, "keys": keys}
    )
    workflow = await acme.workflow(mode="async")
    answers = [await acme.send(workflow, key=key) for key in (*held, "unknown")]
    assert [answer.status for answer in answers] == [202, 202, 403, 401]
    assert answers[2].json["details"] == {"missing": ["runs"]}

    async def used():
        listed = (await node.ok("GET", f"/v1/keys?tenant_id={acme.id}"))["data"]
        return {key["name"] for key in listed if key["last_used_at"]} == {"old", "runner"}

    await eventually(used)
