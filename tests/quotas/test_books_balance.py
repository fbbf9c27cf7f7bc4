"""The books balance, whatever happens to the processes that keep them."""

import time
from functools import partial

import pytest

from tests.quotas.histories import History
from tests.support.checks import DAY
from tests.support.postgres_server import Postgres
from tests.support.processes import wait_until
from tests.support.project import Project, Server
from tests.support.shifted_node import ShiftedClock
from tidegate._core.periods import time_text
from tidegate._counters.failover import Failover
from tidegate._sdk import backend

CHANGES = [History.grant, History.change_plan, History.end_period, History.wipe_redis]
OUTAGES = [History.restart_redis, History.stop_database]


@pytest.fixture
def new_history(tmp_path, redis, monkeypatch):
    clock = ShiftedClock(tmp_path / "clock")
    monkeypatch.setattr(backend, "Failover", partial(Failover, time=clock.time))
    return lambda postgres, seed: History(tmp_path, clock, postgres, redis, seed)


def play(history, events):
    with history.traffic():
        for event in history.rng.sample(events, len(events)):
            history.pause()
            event(history)
        history.pause()
    assert all(tenant.calls for tenant in history.tenants)


@pytest.mark.slow
def test_the_books_balance_and_a_planted_double_count_or_loss_is_found(new_history, postgres):
    with new_history(postgres, 0) as history:
        play(history, [*CHANGES, History.wipe_redis])
        assert history.lasting_problems() == []

        doubled, lost = history.tenants[:2]
        event = {"at": time_text(history.clock()), "tenant_id": doubled.id, "route": ""}
        event |= {"allowed": True, "count": 1, "amounts": {"tokens": 1}}
        batch = {"project_id": history.project_id, "batch_id": "again", "events": [event]}
        history.ok("POST", "/v1/ingest", batch)
        history.wipe_redis()
        forget = f"DELETE FROM quota_periods WHERE tenant_id = '{lost.id}'"
        postgres.sql(forget, history.database_url.rpartition("/")[2])
        found = {tuple(each.split(": ")[:2]) for each in history.problems()}
        assert found >= {("tenant 0", "counted twice"), ("tenant 1", "lost")}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "kills"), [(1, 0), (2, 1), (3, 2)])
def test_the_books_balance_through_outages_and_kills(new_history, seed, kills):
    with Postgres() as postgres, new_history(postgres, seed) as history:
        play(history, 3 * CHANGES + OUTAGES + [History.stop_database] + kills * [History.kill_node])
        assert history.lasting_problems() == []
        # The bound excuses only calls near a kill, so most of the history is held to exact figures.
        counted = [history.faults.counted(c) for each in history.tenants for c in each.calls]
        assert sum(low == high for low, high in counted) > len(counted) / 4


@pytest.mark.slow
@pytest.mark.parametrize("has_counter_file", [True, False])
def test_a_killed_embedded_server_restores_quotas_and_credits(tmp_path, has_counter_file):
    def left():
        return project.verify(key, cost=0)["verdict"]["limits"][0]["remaining"]

    def splits():
        rows = project.ok("GET", f"/v1/statements?project_id={project.id}")["data"]
        return [(row["included"], row["credits_used"], row["overage"]) for row in rows]

    counter_file = tmp_path / "data" / "counters.bin"
    with Server(tmp_path) as server:
        quota = {"rate": "10/year", "notify": [80]}
        project = Project(server, {"default": {"limits": "unlimited", "quotas": [quota]}})
        tenant = project.new_tenant(billing_anchor=time_text(int(time.time() * 1000) - DAY))
        key = project.new_key(tenant)
        project.ok("POST", f"/v1/tenants/{tenant['id']}/credits", {"id": "pack", "amount": 5})
        project.verify(key, cost=4)
        if has_counter_file:
            wait_until(counter_file.exists)
        project.verify(key, cost=8)
        assert splits() == [(10, 2, 0)]
        server.kill()
        if not has_counter_file:
            counter_file.unlink(missing_ok=True)
        server.start()
        wait_until(lambda: left() == 3)
        assert [project.verify(key)["verdict"]["allowed"] for _ in range(4)] == [*[True] * 3, False]
        assert splits() == [(10, 5, 0)]
        assert len(project.ok("GET", "/v1/events?type=quota.threshold")["data"]) == 1
