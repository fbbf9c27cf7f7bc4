import json

import pytest
from sqlalchemy.exc import IntegrityError

from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.tenants.tables import tenants

GOOD = {"id": "a", "limit": 1, "window_ms": 1000, "algorithm": "fixed", "scope": "key"}
BAD_FIELDS = [{"limit": 0}, {"limit": 10**9 + 1}, {"limit": "1"}, {"limit": None}, {"cost": 0}]
BAD_FIELDS += [{"window_ms": 999}, {"window_ms": 1000.5}, {"id": "A"}, {"id": 1}, {"scope": "ip"}]
BAD_SETS = [[GOOD | bad] for bad in BAD_FIELDS] + [[], "1/hour", ["1/hour"], [GOOD, GOOD], [{}]]
BAD_SETS.append([GOOD | {"id": str(n)} for n in range(9)])
BAD_SETS += [[GOOD | bad] for bad in ({"window_ms": None}, {"algorithm": 1}, {"unit": "A"})]
BAD_SETS += [[GOOD | {"burst": 10**9 + 1}], [GOOD | {"unit": "a", "limit": 10**15}]]
BAD_SETS += [
    [GOOD | {"id": str(n), "unit": f"u{n % units}"} for n in range(count)]
    for units, count in ((1, 9), (5, 33))
]
FULLEST = [
    GOOD | {"id": str(n), "unit": f"u{n % 4}", "algorithm": "bucket", "burst": 10**15 - 1}
    for n in range(32)
]


@pytest.mark.shared_node
async def test_a_policy_is_taken_as_toml_and_can_be_sent_back_as_json(node, project):
    path = f"{project}/policy"
    assert "enterprise" in (await node.ok("GET", path))["plans"]
    file = '\ufeff[default]\r\nip = []\r\n[plans.Limits]\r\nlimits = "5 per Minute"\r\n'.encode()
    stored = await node.ok("PUT", path, data=file)
    assert stored["plans"]["limits"]["limits"][0]["limit"] == 5
    audit = await node.ok("GET", "/v1/audit")
    assert await node.ok("PUT", path, await node.ok("GET", path)) == stored
    assert await node.ok("GET", "/v1/audit") == audit
    assert list((await node.call("PUT", path, data=b"")).bad_fields) == ["policy"]
    typo = await node.call("PUT", path, {"default": {"limts": "1/hour"}})
    assert "'limits'" in typo.bad_fields["default.limts"][0]


@pytest.mark.shared_node
async def test_a_change_that_stored_rows_would_not_fit_is_refused(node, project):
    tenant = await node.new_tenant(plan="trial")
    path, before = f"{project}/policy", await node.ok("GET", f"{project}/policy")
    dropped = await node.call("PUT", path, {})
    assert (dropped.status, dropped.json["details"]) == (409, {"plansInUse": {"trial": 1}})
    key = await node.new_key(tenant, limits=[f"1/{n}s" for n in range(1, 8)])
    two = {"limits": "1/minute; 5/hour"}
    for call in (
        ("PUT", path, {"plans": {"trial": two}}),
        ("PATCH", f"/v1/tenants/{tenant['id']}", two),
    ):
        answer = await node.call(*call)
        assert (answer.status, answer.json["details"]) == (409, {"keyId": key["id"]})
    wide = await node.new_tenant(limits=[f"1/{n}s" for n in range(1, 5)])
    answer = await node.call("PUT", path, before | {"routes": {"GET /a": {"limits": "1/hour"}}})
    assert (answer.status, answer.json["details"]) == (409, {"tenantId": wide["id"]})
    assert await node.ok("GET", path) == before


async def test_the_database_checks_limit_sets_from_any_writer(node, project):
    key = await node.new_key()
    await node.ok("PUT", f"{project}/policy", {})

    def edits(limits):
        own = {"project_id": node.workspace.project_id}
        yield api_keys.update().filter_by(id=key["id"]).values(limits=limits)
        yield tenants.update().filter_by(**own).values(limits=limits)
        yield tenants.update().filter_by(**own).values(workflows={"sync": limits})
        for document in (
            {"default": {"limits": limits}},
            {"plans": {"a": {"workflows": {"async": limits}}}},
            {"routes": {"GET /": {"limits": limits}}},
        ):
            yield policies.update().filter_by(**own).values(document=json.dumps(document))

    for limits in (FULLEST, "unlimited", [GOOD, GOOD | {"id": "b", "cost": 5}]):
        for edit in edits(limits):
            async with node.database.write() as connection:
                assert (await connection.execute(edit)).rowcount == 1
    for limits in BAD_SETS:
        for edit in edits(limits):
            with pytest.raises(IntegrityError, match="limit_sets"):
                async with node.database.write() as connection:
                    await connection.execute(edit)


@pytest.mark.shared_node
async def test_a_dry_run_answers_as_the_change_would_and_changes_nothing(node, project):
    tenant = await node.new_tenant(plan="trial")
    await node.new_key(tenant, limits=[f"1/{n}s" for n in range(1, 8)])
    path = f"{project}/policy"
    for policy, status in [
        ({}, 409),
        ({"plans": {"trial": {"limits": "1/minute; 5/hour"}}}, 409),
        ({"plan": {}}, 400),
        ({"plans": {"trial": {"limits": "5/hour"}}}, 200),
    ]:
        before = [await node.ok("GET", each) for each in (path, "/v1/audit")]
        tried = await node.call("POST", f"{path}/dry-run", policy)
        assert [await node.ok("GET", each) for each in (path, "/v1/audit")] == before
        real = await node.call("PUT", path, policy)
        assert (tried.status, tried.json) == (real.status, real.json)
        assert real.status == status
