import asyncio
from datetime import UTC, datetime

import pytest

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
    "schedule",
    [
        "",
        "soon",
        "61 * * * *",
        "* * * * * *",
        "0 0 30 2 *",
        "*/0 * * * *",
        "* * * * 1#2/2",
        "1," * 200,
    ],
)
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(ValueError, match=r"cron|longer"):
        checked_schedule(schedule)


def test_schedules_and_zones_are_read_as_people_type_them():
    assert checked_schedule(" 0  9\t* * mon-fri\n") == "0 9 * * mon-fri"
    assert checked_zone(" europe/berlin ") == "Europe/Berlin"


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
