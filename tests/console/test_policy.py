import asyncio

import pytest

from tests.console.operators import Tab, apply, field, link, text_of
from tidegate._core.policy import BUILT_IN_POLICY, Policy, parse_policy
from tidegate._server.console.policy_review import review
from tidegate._server.console.policy_toml import policy_toml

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
        ('[plans.trial]\nlimits = "1/hour"\n[plans.Trial]\nlimits = "2/huor"', [3]),
        ('[plans.Trial]\nLimits = "2/huor"\n[plans.trial]\nlimits = "1/hour"', [2, 3]),
        ('[routes."/a"]\ncost = 1\n[routes."/A"]\ncost = -1', [4]),
        ('[routes."/a[0]"]\ncost = 1\n[routes."/a[1]"]\ncost = -1', [4]),
        ('[default]\nlimits = [\n"1/hour",\n"2/huor",\n]', [4]),
        ('[[default.limits]]\nrate = "1/hour"\n[[default.limits]]\nrate = "1/day"\nx = 1', [5]),
        ('{"plans": 1}', [None]),
        ("", [None]),
    ],
)
def test_an_error_is_shown_at_its_line(draft, lines):
    assert sorted(each.line for each in review(BUILT_IN_POLICY, draft).errors) == lines


@pytest.mark.shared_node
async def test_an_overtaken_draft_is_refused_until_it_is_merged(node, operator):
    path = f"/v1/projects/{node.workspace.project_id}/policy"
    await apply(node, {"units": ["a"], "plans": {"trial": {"limits": "100/hour"}, "old": {}}})
    tab = await operator.tab("/policy/edit", "policy")
    mine = tab.values["draft"].replace("100/hour", "77/hour").replace('["a"]', '["a", "mine"]')
    mine = mine.replace("[plans.old]", "")
    plans = {"trial": {"limits": "50/hour", "caps": {"api_keys": 3}}, "old": {}, "gold": {}}
    await apply(node, {"units": ["a", "theirs"], "plans": plans})
    theirs = await node.ok("GET", path)

    for _ in range(2):  # Sending it again is no way round the conflict.
        refused = await tab.send({"draft": mine}, to="/policy")
        assert refused.status == 409 and "Apply policy" not in text_of(refused)
        tab = Tab(operator, refused, "policy")
    assert "plans.trial.limits, 100/hour to 50/hour" in text_of(refused)
    assert "By krsk_…" in text_of(refused) and "theirs is 50/hour, and yours" in text_of(refused)
    merged = Tab(operator, await tab.send(to="/policy/merge"), "policy")
    assert await node.ok("GET", path) == theirs

    assert "trial 77/hour 385/hour" in await operator.follow(await merged.send(to="/policy"))
    now = await node.ok("GET", path)
    assert (now["units"], list(now["plans"])) == (["a", "theirs", "mine"], ["trial", "gold"])
    assert now["plans"]["trial"]["caps"] == {"api_keys": 3}
    assert "A console session 43,200 s" in await operator.read("/policy/limits")
    for base in ("", "é", "W10=", "WzAsIDFd"):
        assert (await operator.post("/policy", {"draft": mine, "base": base})).status == 400


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
@pytest.mark.shared_node
async def test_of_drafts_that_are_applied_at_once_only_one_wins(operator):
    base = field(await operator.get("/policy/edit"), "base")
    forms = [{"base": base, "draft": f"[plans.p{n}]"} for n in range(6)]
    answers = await asyncio.gather(*(operator.post("/policy", form) for form in forms))
    assert sorted(answer.status for answer in answers) == [303] + [409] * 5


async def test_a_review_says_what_applying_would_meet_and_do(node, operator):
    await apply(node, {"plans": {"growth": {"limits": "100/hour"}}})
    await node.new_tenant(name="Grower", plan="growth")
    await node.new_tenant(name="Other")
    tab = await operator.tab("/policy/edit", "policy")
    review = await tab.send({"draft": '[routes."/items/[id]"]'})
    assert "drops the plan growth" in text_of(review) and "write /items/{id}" in text_of(review)
    assert "Apply policy" not in text_of(review)
    listed = await operator.read(link(review, "its 1 tenant"))
    assert "Grower" in listed and "Other" not in listed

    text = text_of(await tab.send({"draft": '[plans.growth]\nlimits = "5/minute"'}))
    assert "Starts again growth: 5/minute per key, 25/minute for all keys together" in text
    text = text_of(await tab.send({"draft": '[plans.growth]\nlimits = "5/hour"'}))
    assert "Starts again" not in text and "Every limit keeps its usage" in text


async def test_old_sdks_are_warned_of_only_while_one_follows(node, operator, clock):
    feed, warning = f"/v1/projects/{node.workspace.project_id}/feed", "is following this project"
    await node.ok("GET", feed)
    assert warning not in await operator.read("/policy")
    draft = {"draft": '[default]\nlimits = "8 concurrent"'}
    assert warning in text_of(await operator.post("/policy/edit", draft))
    await apply(node, {"default": {"limits": "8 concurrent"}})
    await node.app.state.console.old_followers.store()
    assert "can't enforce all of default.limits" in await operator.read("/policy")
    clock.advance(5 * 60_000)
    await node.ok("GET", f"{feed}?version=2")
    assert warning not in await operator.read("/policy")


async def test_the_policy_page_and_its_editor_have_every_part_of_a_policy(node, operator):
    default = {"ip_exempt": ["203.0.113.0/24"], "ip_counts": "anonymous", "refund_on": ["5xx"]}
    quotas = ["9/day", {"rate": "50 tokens/month", "overage": "allow", "notify": [80]}]
    limits = [{"limit": 5, "algorithm": "calendar", "period": "week"}]
    plans = {"pro": {"limits": limits, "quotas": quotas}, "free": {"quotas": []}}
    routes = {"POST /chat": {"requires": ["write"]}}
    await apply(node, {"units": ["tokens"], "default": default, "plans": plans, "routes": routes})
    text = await operator.read("/policy")
    for words in ("no valid caller", "203.0.113.0/24", "9/day; 50 tokens/month", "Requires write"):
        assert words in text
    assert "No changes" in text_of(await (await operator.tab("/policy/edit", "policy")).send())
