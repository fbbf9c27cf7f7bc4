import asyncio

import pytest
from sqlalchemy import update

from tests.console.operators import field, text_of
from tidegate._core.policy import BUILT_IN_POLICY, Policy, parse_policy
from tidegate._server.console.policy_review import review
from tidegate._server.console.policy_toml import policy_toml
from tidegate._server.features.audit.tables import audit_entries

ODD = {"id": "odd", "limit": 9, "window_ms": 1500, "algorithm": "fixed", "cost": 2}
UNUSUAL = {
    "default": {"ip": [], "limits": ["5/30s", {"limit": 7, "window_ms": 90_500}]},
    "plans": {
        "größe 2.0": {"limits": [ODD, {"limit": 3, "window_ms": 60_000, "scope": "tenant"}]},
        "bare": {},
        "monthly": {"limits": "1,000,000/month", "workflows": {"sync": "1/second; 9/day"}},
    },
    "routes": {
        'POST /a"b/{id}': {"cost": 0, "limits": "3/minute", "ip": "5/5m", "on_failure": "closed"},
        "GET /status": {"exempt": True},
    },
}


@pytest.mark.parametrize("policy", [BUILT_IN_POLICY, Policy.from_dict(UNUSUAL)])
def test_the_editor_starts_with_text_that_means_the_policy_in_force(policy):
    assert parse_policy(policy_toml(policy).encode()) == policy


def test_the_editor_writes_plain_limits_as_rates():
    assert '[plans.trial]\nlimits = "100/hour"\n' in policy_toml(BUILT_IN_POLICY)


@pytest.mark.parametrize(
    ("draft", "lines"),
    [
        ('[default]\r\n\r\n[plans.Gold]\r\nlimits = ["1/hour", "2/minuet"]\r\n', [4]),
        ('[default]\ncaps = { api_keys = -1 }\n[routes."GET /a.b"]\n  cots = 1', [2, 4]),
        ("[default]\n\n[plan.gold]", [3]),
        ("[default]\nlimits = 5/minute\n", [2]),
        ("[default]\nlimits = [", [2]),
        ('{"plans": 1}', [None]),
        ("", [None]),
    ],
)
def test_an_error_is_shown_at_its_line(draft, lines):
    assert sorted(each.line for each in review(BUILT_IN_POLICY, draft).errors) == lines


async def test_a_draft_that_drops_a_plan_or_was_overtaken_is_kept_and_not_applied(node, operator):
    path = f"/v1/projects/{node.workspace.project_id}/policy"
    await node.new_tenant(plan="trial")
    form = {"base": field(await operator.get("/policy/edit"), "base"), "draft": "[plans.gold]"}
    refused = await operator.post("/policy", form)
    assert refused.status == 409 and "drops plans that tenants are on" in text_of(refused)

    theirs = await node.ok("PUT", path, {"plans": {"trial": {"limits": "1/day"}}})
    mistyped = await operator.post("/policy", form | {"draft": "[plan.trial]"})
    assert (mistyped.status, field(mistyped, "base")) == (400, form["base"])
    form["draft"] = '[plans.trial]\nlimits = "2/day"'
    refused = await operator.post("/policy", form)
    assert "changed by someone else" in text_of(refused) and "1/day as key.1d" in text_of(refused)
    assert await node.ok("GET", path) == theirs
    await operator.submit("/policy", form | {"base": field(refused, "base")})
    assert "trial 2/day 10/day" in await operator.read("/policy")
    assert "A console session 43,200 s" in await operator.read("/policy/limits")


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
async def test_of_drafts_that_are_applied_at_once_only_one_wins(operator):
    base = field(await operator.get("/policy/edit"), "base")
    forms = [{"base": base, "draft": f"[plans.p{n}]"} for n in range(6)]
    answers = await asyncio.gather(*(operator.post("/policy", form) for form in forms))
    assert sorted(answer.status for answer in answers) == [303] + [409] * 5


async def test_verifying_finds_an_entry_that_was_changed(node, operator):
    await node.new_key()
    assert "The chain is intact. 5 entries verified" in text_of(await operator.post("/audit"))
    change = update(audit_entries).filter_by(workspace_id=node.workspace.workspace_id, sequence=4)
    async with node.database.write() as connection:
        await connection.execute(change.values(details="{", at="never", target_id="nobody"))
    assert "The chain breaks at entry 4" in text_of(await operator.post("/audit"))


async def test_a_review_shows_warnings_and_the_refusal_that_applying_would_meet(node, operator):
    await node.new_tenant(plan="trial")
    text = text_of(await operator.post("/policy/edit", {"draft": '[routes."/items/[id]"]'}))
    assert "drops plans that tenants are on" in text and "write /items/{id}" in text
    assert "drops plans" not in text_of(
        await operator.post("/policy/edit", {"draft": "[plans.trial]"})
    )
    assert "enterprise" in await operator.read("/policy")
