import asyncio
import json
import re
import shlex
from datetime import UTC, datetime

import pytest

from tests.support.cli import invoke
from tests.workflows.customer import MINUTE, Customer
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.workflows.schedules import (
    checked_schedule,
    checked_zone,
    next_tick_ms,
)


def ticks(schedule, after, count):
    """In UTC, for New York, whose clocks change at 07:00 on 8 March and 06:00 on 1 November."""
    ms = milliseconds(datetime.fromisoformat(f"2026-{after}").replace(tzinfo=UTC))
    for _ in range(count):
        ms = next_tick_ms(schedule, "America/New_York", ms)
        yield moment(ms).strftime("%m-%d %H:%M")


@pytest.mark.parametrize(
    ("schedule", "after", "expected"),
    [
        ("30 2 * * *", "03-07 08:00", ["03-08 07:00", "03-09 06:30"]),
        ("15,45 2,3 * * *", "03-08 06:00", ["03-08 07:00", "03-08 07:15", "03-08 07:45"]),
        ("30 * * * *", "03-08 06:00", ["03-08 06:30", "03-08 07:30"]),
        ("30 1 * * *", "11-01 00:00", ["11-01 05:30", "11-02 06:30"]),
        ("30 1 * * *", "11-01 06:10", ["11-02 06:30"]),
        ("30 * * * *", "11-01 05:00", ["11-01 05:30", "11-01 06:30", "11-01 07:30"]),
        ("@daily", "11-01 00:00", ["11-01 04:00", "11-02 05:00"]),
    ],
)
def test_ticks_at_daylight_saving_changes(schedule, after, expected):
    assert list(ticks(schedule, after, len(expected))) == expected


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ("", "it has 0"),
        ("61 * * * *", "'61' is not valid as the minute, which is 0 to 59"),
        ("0 25-2 * * *", "'25-2' is not valid as the hour"),
        ("0 9 * * Mondy", "'Mondy' is not valid as the day of the week, which is 0 to 6, or SUN"),
        ("* * * * * *", "it has 6, and there is none for seconds"),
        ("CRON_TZ=UTC 0 9 * * *", "as `timezone`"),
        ("@every 5m", "the only nicknames are @hourly"),
        ("0 9 ? * 2", "write the day's name"),
        ("0 9 28-3/2 * *", "list the days"),
        ("0 0 30 2 *", "never comes"),
        ("*/0 * * * *", "'*/0' is not valid as the minute"),
        ("* * * * 1#2/2", "is not valid as the day of the week"),
        ("1," * 200, "longer"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(schedule, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        checked_schedule(schedule)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * 5-1", "0 9 * * 5,6,0,1"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * 7-7", "0 9 * * 0"),
        ("0 9 * * FRI-TUE/2,WED", "0 9 * * 5,0,2,3"),
        ("0 9 1 NOV-FEB *", "0 9 1 1,2,11,12 *"),
        ("0 22-4/2 * * *", "0 0,2,4,22 * * *"),
        ("58-1 9 30-2 * *", "0,1,58,59 9 1,2,30,31 * *"),
        ("0 9 * Sept Monday, Tues, thursday \u2013 Friday", "0 9 * 9 1,2,4,5"),
        ("0 9 ? * FRI#2", "0 9 * * 5#2"),
        ("0 9 15 * ?", "0 9 15 * *"),
    ],
)
def test_a_schedule_ticks_as_it_was_meant(typed, meant):
    after = "01-01 00:00"
    assert list(ticks(checked_schedule(typed), after, 20)) == list(ticks(meant, after, 20))


def test_schedules_and_zones_are_read_as_people_type_them():
    assert checked_schedule(" 0  9\t* * mon-fri\n") == "0 9 * * mon-fri"
    assert checked_zone(" europe/berlin ") == "Europe/Berlin"
    assert checked_zone("America/New York") == "America/New_York"
    with pytest.raises(ValueError, match="did you mean Asia/Tokyo"):
        checked_zone("Tokyo")


async def test_the_command_line_warns_of_a_near_miss(node, acme, target, monkeypatch):
    async def warnings(command):
        result = await asyncio.to_thread(invoke, [*shlex.split(command), "--json"])
        assert json.loads(result.stdout)["tenant_id"] == acme.id
        return result.stderr

    monkeypatch.setenv("TIDEGATE_URL", node.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", node.workspace.secret_key)
    webhook = f"webhook create {acme.id} {target.url} --event-types"
    workflow = f"workflow create {acme.id} a {target.url}"
    for command in (webhook, f"{workflow} --schedule '*/60 9 * * SAT-SUN' --event-types"):
        assert "Did you mean limit.exceeded?" in await warnings(f"{command} a.b,limit.exceded")
        assert await warnings(f"{command} order.created,limit.exceeded") == ""
    assert "not mean every 90 minutes" in await warnings(f"{workflow} --schedule '*/90 * * * *'")


async def test_each_tick_starts_one_run_over_all_nodes_and_downtime_one_more(pair, target, clock):
    async def tick(ms):
        clock.advance(ms)
        await asyncio.gather(*(node.app.state.workflows.cron.start_due() for node in pair * 2))
        return len(await acme.settled())

    acme = await Customer.of(pair[0], target)
    workflow = await acme.workflow(schedule="*/5 * * * *", timezone="Asia/Kathmandu")
    assert workflow["next_run_at"] == "2100-01-01T00:05:00Z"
    assert [await tick(ms) for ms in (5 * MINUTE - 1, 1, 0, 31 * MINUTE, 4 * MINUTE)] == [
        0,
        1,
        1,
        2,
        3,
    ]
    sent = [(each.json["scheduled_at"][11:16], each.json["missed_ticks"]) for each in target.at()]
    assert sent == [("00:05", False), ("00:10", True), ("00:40", False)]
    await acme.set(disabled=True)
    assert await tick(5 * MINUTE) == 3
    await acme.set(disabled=False)
    edited = await acme.node.ok("PATCH", f"/v1/workflows/{workflow['id']}", {"schedule": None})
    assert (edited["next_run_at"], await tick(5 * MINUTE)) == (None, 3)


async def test_an_event_starts_its_own_tenants_listeners_once(node, acme, target):
    await acme.workflow(event_types=["order.paid", "key.created"])
    await acme.workflow(event_types=["order.paid"], env="test")
    await acme.workflow()
    await (await Customer.of(node, target)).workflow(event_types=["order.paid"])
    event_id = await acme.publish(data={"n": 1})
    assert len((await node.ok("GET", "/v1/runs"))["data"]) == 1
    await acme.publish(data={"n": 1}, id=event_id)
    await acme.publish("order.lost")
    (arrival,) = await target.got(1)
    assert (arrival.json["id"], arrival.json["data"]) == (event_id, {"n": 1})
    await node.new_key({"id": acme.id})
    started = [(run["source"], run["event_type"]) for run in await acme.settled()]
    assert started == [("event", "order.paid"), ("event", "key.created")]


@pytest.mark.parametrize("budget", ["300/minute", "1/minute"])
async def test_failures_cannot_start_each_other_for_ever(node, acme, target, budget):
    await acme.budget(budget)
    target.answers["/"] = 500
    hook = {"tenant_id": acme.id, "url": f"{target.url}/hook", "event_types": ["run.failed"]}
    await node.ok("POST", "/v1/webhooks", hook)
    first, _ = [await acme.workflow(event_types=["run.failed"]) for _ in range(2)]
    await acme.start(first)
    await target.got(3, "/hook")
    runs = [(run["event_type"], run["status"]) for run in await acme.settled()]
    assert runs == [(None, "failed"), ("run.failed", "failed"), ("run.failed", "failed")]
    assert target.at("/hook")[0].json["data"]["event_type"] is None
