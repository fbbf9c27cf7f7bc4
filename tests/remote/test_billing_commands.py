"""The commands that a vendor bills with, against a real server."""

import csv
import io

import pytest
import urllib3

from tests.support.cli import run
from tests.support.processes import wait_until
from tidegate import TidegateError

POLICY = """
units = ["tokens"]
[default]
limits = ["100/hour", "10/second burst 50", "900 tokens/minute", "2 concurrent"]
[plans.pro]
quotas = ["10/month", { rate = "1,000 tokens/month", overage = "allow", notify = [80] }]
"""
FORMULA = "=HYPERLINK(1);@A1"


@pytest.fixture(autouse=True)
def signed_in(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tidegate.toml").write_text(POLICY)
    monkeypatch.setenv("TIDEGATE_URL", project.server.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", project.server.workspace["secret_key"])
    monkeypatch.setenv("TIDEGATE_PROJECT_ID", project.id)


def rows(command):
    return list(csv.DictReader(io.StringIO(run(f"{command} --csv"))))


def test_the_policy_s_commands_show_and_explain_quotas(tmp_path):
    sold = "10/month; 1,000 tokens/month (overage allowed), notifies at 80%"
    assert sold in run("policy check") and sold in run("policy apply")
    assert run("policy show") == run("policy check")
    page = run("policy docs")
    assert "| pro | 10 requests | month | Refused |" in page
    assert "| pro | 1,000 tokens | month | Allowed, and counted as overage |" in page
    topics = [
        "**A burst**",
        "**A concurrent limit**",
        "such as `tokens`",
        "## What a period includes",
    ]
    assert all(topic in page for topic in topics) and "**A calendar limit**" not in page
    (tmp_path / "tidegate.toml").write_text(POLICY.replace("[80]", "[90]"))
    (change,) = [line for line in run("policy apply --dry-run").splitlines() if "quotas " in line]
    assert "80%" in change and "90%" in change
    calendar = '[default]\nlimits = [{ rate = "5/week", algorithm = "calendar" }]'
    (tmp_path / "tidegate.toml").write_text(calendar)
    page = run("policy docs tidegate.toml")
    assert "**A calendar limit**" in page and not any(topic in page for topic in topics)


def test_a_tenant_s_quotas_and_anchor_are_set_and_cleared():
    run("policy apply")
    run("tenant create Acme --external-id acme --plan pro --billing-anchor 2024-01-31")
    assert run("tenant show acme --json")["billing_anchor"] == "2024-01-31T00:00:00Z"
    assert "2,000/month; 5 tokens/day" in run(
        "tenant update acme --quotas '2,000/month; 5 tokens/day'"
    )
    allowed = """'[{"rate": "7/week", "overage": "allow"}]'"""
    run(f"tenant update acme --quotas {allowed} --billing-anchor 2024-03-01T09:30:00+02:00")
    assert "7/week (overage allowed)" in run("tenant list")
    assert run("tenant status acme --json")["quotas"][0]["period_end"].endswith("T07:30:00Z")
    for given, ids in (("[]", []), ("", ["quota.month", "quota-tokens.month"])):
        run(f"tenant update acme --quotas '{given}'")
        assert [each["id"] for each in run("tenant status acme --json")["quotas"]] == ids
    for option, field in (("--quotas 5/hour", "quotas"), ("--billing-anchor 2024-02-30", "anchor")):
        with pytest.raises(TidegateError, match=f"VALIDATION_FAILED.*{field}"):
            run(f"tenant update acme {option}")
    assert run("tenant update acme --billing-anchor '' --json")["billing_anchor"] is None


def test_from_a_grant_to_a_statement(project):
    run("policy apply")
    run(f"tenant create Acme --plan pro --external-id '{FORMULA}'")
    acme, safe = f"'{FORMULA}'", "'=HYPERLINK(1);'@A1"
    for _ in range(2):
        run(f"credits grant {acme} 1,005 --id pay-1 --note=-2+3")
    run(f"credits grant {acme} -1,000 --id fix-1")
    grants = [(row["id"], row["amount"], row["note"]) for row in rows(f"credits list {acme}")]
    assert grants == [("pay-1", "1005", "'-2+3"), ("fix-1", "-1000", "")]
    assert run(f"credits list {acme} --env test --json") == []

    key = run(f"key create {acme} --json")
    run(f"key verify {key['key']} --cost 12 --amount tokens=800")
    status = {row["id"]: row for row in rows(f"tenant status {acme}")}
    figures = [status["quota.month"][name] for name in ("used", "remaining", "credits")]
    assert figures == ["12", "0", "3"] and status["tenant.1h"]["used"] == "12"

    wait_until(lambda: len(run(f"statements --tenant {acme} --json")) == 2)
    splits = [
        (r["external_id"], r["unit"], r["included"], r["credits_used"]) for r in rows("statements")
    ]
    assert splits == [(safe, "", "10", "2"), (safe, "tokens", "800", "0")]
    assert " requests " in run("statements") and rows("statements --to 2020-01-01") == []
    (used,) = wait_until(lambda: rows("usage --group-by tenant"))
    assert (used["external_id"], used["units"], used["amounts"]) == (safe, "12", '{"tokens":800}')
    assert key["id"] in run("usage --group-by key --step day")

    headers = {"Authorization": f"Bearer {project.server.workspace['secret_key']}"}
    url = f"{project.server.url}/v1/statements?format=csv&project_id={project.id}"
    with urllib3.PoolManager() as http:
        downloaded = http.request("GET", url, headers=headers).data.decode()
    assert downloaded.splitlines() == run("statements --csv").splitlines()


def test_mistakes_are_named_and_grant_nothing():
    run("policy apply")
    run("tenant create Acme --external-id acme")
    assert "no quota on tokens" in run("credits grant acme 5 --unit tokens --id a")
    for command, error in {
        "credits grant acme 6 --unit tokens --id a": "CONFLICT",
        "credits grant acme 1.000 --id b": "AMOUNT: '1.000' must be a whole number",
        "credits grant acme 1,5 --id b": "AMOUNT",
        "credits grant acme 0 --id b": "amount",
        "credits grant acme 5 --unit token --id b": "did you mean 'tokens'",
        "credits grant nobody 5 --id b": "NOT_FOUND",
        "statements --json --csv": "--csv",
        "statements --from yesterday --csv": "from",
        "usage --group-by plan": "group_by",
    }.items():
        with pytest.raises(TidegateError, match=error):
            run(command)
    run("credits grant acme 5 --id b --unti tokens", status=2)
    assert len(run("credits list acme --json")) == 1
