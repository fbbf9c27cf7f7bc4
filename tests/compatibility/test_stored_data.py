import gzip
import json
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.compatibility.stored_data import LIMITS, STORED, after_a_cancel, denials
from tests.operations.deployment import assert_whole
from tests.support.postgres_server import postgres_program
from tidegate._counters.opening import open_store
from tidegate._counters.saved import load_counters


@pytest.fixture(params=["0.1.0"])
def release(request):
    return STORED / request.param


of_every_release = pytest.mark.parametrize("release", LIMITS, indirect=True)


def facts(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_counters_whole(store, release, written):
    assert denials(store, release.name) == written["denials"]
    if release.name != "0.1.0":  # It had no reservations.
        assert after_a_cancel(store, release.name) == written["cancel"]


async def test_a_sqlite_database_opens_whole(release, tmp_path, clock):
    path = tmp_path / "old.db"
    path.write_bytes(gzip.decompress((release / "sqlite.db.gz").read_bytes()))
    await assert_whole(tmp_path, clock, f"sqlite:///{path}", facts(release, "sqlite"))


async def test_a_postgres_dump_opens_whole(release, tmp_path, clock, postgres):
    url, sql = postgres.new_database(), gzip.decompress((release / "postgres.sql.gz").read_bytes())
    load = [postgres_program("psql"), "-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-", url]
    subprocess.run(load, input=sql, check=True)
    await assert_whole(tmp_path, clock, url, facts(release, "postgres"))


@of_every_release
def test_a_counter_file_opens_whole(release, tmp_path, clock):
    written = facts(release, "counters")
    clock.ms = written["now_ms"]
    store = open_store("memory://", "closed", 10, clock.time)
    load_counters(store, shutil.copy(release / "counters.bin", tmp_path / "counters.bin"))
    assert_counters_whole(store, release, written)


@of_every_release
def test_redis_values_open_whole(release, redis, clock):
    written = facts(release, "counters")
    clock.ms = written["now_ms"]
    for name, value in written["redis"].items():
        redis.call("SET", name, bytes.fromhex(value))
    for name, lease_ends in written.get("redis_slots", {}).items():
        for holder, lease_end in lease_ends.items():
            redis.call("ZADD", name, lease_end, holder)
    with closing(open_store(redis.url, "closed", 10, clock.time)) as store:
        assert_counters_whole(store, release, written)
