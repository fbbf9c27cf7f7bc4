"""What a replay decides, and what it says."""

import tracemalloc

import pytest

from tests.replay.logs import combined, record, refused
from tidegate._cli.replay import logs
from tidegate._cli.replay import refused as refused_callers

CALLERS = "--key-field key --tenant-field tenant --plan-field plan"
PLANS = {
    "default": {"ip": [], "tenant_multiplier": 2},
    "plans": {"free": {"limits": "2/minute"}, "pro": {"limits": "10/minute"}},
    "routes": {"POST /exports/{id}": {"cost": 5}, "GET /status": {"exempt": True}},
}


def limit(report, limit_id, rate=None):
    (row,) = (r for r in report["limits"] if r["id"] == limit_id and rate in (None, r["rate"]))
    return row


def test_refusals_are_listed_by_limit_route_and_caller_with_each_peak(replay):
    lines = [record(n, key=key, tenant="acme", plan="Free") for n, key in enumerate("aaabbc")]
    lines += [record(9, "POST /exports/1", key="p", tenant="globex", plan="pro")] * 3
    lines += [record(9, "GET /status", key="a", tenant="acme", plan="free")]
    report = replay(PLANS, lines, options=CALLERS)
    assert (report["allowed"], refused(report)) == (7, {"a": 1, "c": 1, "p": 1})
    assert [row["limits"] for row in report["callers"]] == [["key.1m"], ["tenant.1m"], ["key.1m"]]
    assert report["routes"] == [
        {"route": None, "requests": 7, "refused": 2},
        {"route": "POST /exports/{id}", "requests": 3, "refused": 1},
    ]
    assert limit(report, "tenant.1m", "4/minute") == {
        "id": "tenant.1m",
        "scope": "tenant",
        "rate": "4/minute",
        "limit": 4,
        "shadow": False,
        "refused": 1,
        "overage": 0,
        "peak": 4,
        "peak_percent": 100,
        "peak_by": "acme",
        "peak_at": "2026-10-05T09:00:04Z",
    }
    assert limit(report, "tenant.1m", "20/minute")["peak_percent"] == 50
    table = replay(PLANS, lines, options=f"{CALLERS} --top 1", as_json=False)
    assert "Refused: 3, from 3 callers." in table and "and 2 more" in table


def test_against_shows_who_is_newly_refused(replay):
    before = {"plans": {"free": {"limits": "5/minute"}, "pro": {"limits": "1/minute"}}}
    lines = [record(n, key=plan, plan=plan) for n in range(6) for plan in ("free", "pro")]
    options = f"--key-field key --plan-field plan --against {replay.file('old.json', before)}"
    changes = replay(PLANS, lines, options=options)["against"]
    (caller,) = changes.pop("callers")
    assert (caller["key"], caller["refused"], caller["refused_before"]) == ("free", 4, 1)
    counts = {"newly_refused": 3, "newly_refused_callers": 1, "no_longer_refused": 5}
    assert changes == counts | {"refused": 6}
    assert "Newly refused: 3, from 1 caller." in replay(
        PLANS, lines, options=options, as_json=False
    )


def test_statuses_earn_refunds_and_shadows_refuse_nobody(replay):
    login = {"ip": ["2/hour", {"rate": "1/hour", "shadow": True}], "refund_on": ["2xx", 499]}
    statuses = [200, 200, 200, 401, 499, 200]
    lines = [combined(n, "POST /login", status=status) for n, status in enumerate(statuses)]
    report = replay({"routes": {"POST /login": login}}, lines)
    assert refused(report) == {"192.0.2.1": 1}
    assert report["callers"][0]["first_refused_at"] == "2026-10-05T09:00:05Z"
    assert [row["refused"] for row in report["limits"] if row["shadow"]] == [2]


def test_what_a_log_cannot_tell_is_named(replay):
    policy = {
        "units": ["tokens"],
        "default": {"limits": ["9/second", "100 tokens/minute", "1 concurrent"], "refund_on": 500},
        "plans": {"pro": {}},
        "routes": {"POST /chat": {"amounts": {"tokens": 40}, "requires": ["write"]}},
    }
    lines = [record(0, "POST /chat", key="k", status=None)] * 3
    lines += [record(0, "POST /chat"), record(1, "OPTIONS /chat")]
    report = replay(policy, lines, options="--key-field key")
    assert report["callers"][0]["limits"] == ["key-tokens.1m"] and report["refused"] == 1
    notes = dict(note.split(": ", 1) for note in report["unknown"])
    assert list(notes) == [
        *("Keys and overrides", "Tenants", "Plans", "Concurrency", "Amounts", "Permissions"),
        *("Statuses", "Times", "Preflights"),
    ]
    assert "key.concurrent" in notes["Concurrency"] and "key-tokens.1m" in notes["Amounts"]
    assert not any("concurrent" in row["id"] for row in report["limits"])


def test_likely_mistakes_are_warned_of(replay):
    lines = [record(0, key="k", plan="gold", ip="unix:")] * 3 + [record(0, key="REDACTED")]
    policy = {"default": {"ip": "1/hour"}}
    report = replay(policy, lines, options="--key-field key --tenant-field org --plan-field plan")
    phrases = ["'org', which --tenant-field", "REDACTED in 1 line", "'gold'", "3 requests with no"]
    assert report["refused"] == 0
    assert all(phrase in text for phrase, text in zip(phrases, report["warnings"], strict=True))


def test_addresses_are_found_and_counted_as_the_middleware_does(replay):
    policy = {"default": {"ip": "1/hour", "ip_exempt": ["203.0.113.0/24"]}}
    hops = ["6.6.6.6, 192.0.2.9, 10.0.0.2", "192.0.2.9", "2001:db8::1", "2001:db8::2", "-", "-"]
    hops += ["203.0.113.5"] * 2
    lines = [combined(0, ip="10.0.0.1", extra=f' "{each}"') for each in hops]
    report = replay(policy, lines, options="--ip-field extra.1 --trusted-proxies 10.0.0.0/8")
    assert refused(report) == {"192.0.2.9": 1, "2001:db8::2": 1, "10.0.0.1": 1}


def test_a_key_that_may_be_a_secret_is_shortened_and_still_counted_apart(replay):
    keys = [f"tg_live_{middle * 36}abcd" for middle in "xy"]
    lines = [record(0, key=key, key_id=key) for key in keys] * 3
    report = replay(PLANS, lines, options="--key-field key --assume-plan free")
    assert [(row["key"], row["refused"]) for row in report["callers"]] == [("tg_live_…abcd", 1)] * 2
    assert "xxx" not in str(report)
    assert (
        list(refused(replay(PLANS, lines, options="--key-field key_id --assume-plan free"))) == keys
    )


def test_counts_stay_exact_when_callers_no_longer_fit_in_memory(replay, monkeypatch):
    monkeypatch.setattr(refused_callers, "_ROWS_IN_MEMORY", 3)
    lines = [record(turn, key=str(n)) for turn in range(12) for n in range(10) if turn < n + 3]
    report = replay(PLANS, lines, options="--key-field key --assume-plan free")
    assert refused(report) == {str(n): n + 1 for n in range(10)}


@pytest.mark.slow
def test_memory_follows_the_live_subjects_and_not_the_lines(replay, monkeypatch):
    monkeypatch.setattr(logs, "SORTED_LINES", 300)
    monkeypatch.setattr(refused_callers, "_ROWS_IN_MEMORY", 300)

    def peak_bytes(count):
        log = replay.file("long.log", (record(n, key=f"k{n // 4}") for n in range(count)))
        tracemalloc.start()
        try:
            report = replay(PLANS, options=f"{log} --key-field key --assume-plan free --top 5")
            assert report["refused"] == count // 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(100)
    assert peak_bytes(30_000) < 1.2 * peak_bytes(3_000)


def test_quotas_follow_the_logs_calendar(replay):
    plans = {"hard": {"quotas": ["2/day"]}, "none": {"quotas": ["0/day"]}}
    plans["soft"] = {"quotas": [{"rate": "2/day", "overage": "allow"}]}
    hours = [0, 1, 14, 15, 16]  # The log starts at 09:00, so the last two are on the next day.
    lines = [record(hour * 3_600, tenant=plan, plan=plan) for hour in hours for plan in plans]
    lines += [record(17 * 3_600, tenant="soft", plan="soft", status=503)]
    policy = {"default": {"refund_on": "5xx"}, "plans": plans}
    report = replay(policy, lines, options="--tenant-field tenant --plan-field plan")
    assert refused(report) == {"none": 5, "hard": 1}
    quotas = [row for row in report["limits"] if row["id"] == "quota.day"]
    assert [(row["refused"], row["overage"]) for row in quotas] == [(5, 0), (1, 0), (0, 1)]
    assert any(note.startswith("Quotas: ") for note in report["unknown"])
