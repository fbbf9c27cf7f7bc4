import gzip
import json
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.compatibility.stored_data import LIMITS, STORED, after_a_cancel, denials
from tests.operations.deployment import assert_whole
from tests.operations.metered_project import IMPORTED_KEY
from tests.support.postgres_server import postgres_program
from tidegate._core.api_keys import api_key_digests
from tidegate._core.feed import Replica, decode_page
from tidegate._counters.opening import open_store
from tidegate._counters.saved import load_counters


@pytest.fixture(params=LIMITS)
def release(request):
    return STORED / request.param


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


def test_a_counter_file_opens_whole(release, tmp_path, clock):
    written = facts(release, "counters")
    clock.ms = written["now_ms"]
    store = open_store("memory://", "closed", 10, clock.time)
    load_counters(store, shutil.copy(release / "counters.bin", tmp_path / "counters.bin"))
    assert_counters_whole(store, release, written)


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


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)  # Real code stands in for 0.1's feed.
def test_a_page_of_the_feed_is_read_whole(release):
    written, replica = facts(release, "sqlite"), Replica()
    replica.take(decode_page((release / "feed.json").read_bytes()))
    for key, permissions in ((written["metered"]["key"], ("read",)), (IMPORTED_KEY, None)):
        found = replica.view.judge(api_key_digests(key, "live"), None, written["now_ms"])
        assert (found.code, found.key.permissions) == (None, permissions)
    assert found.tenant.billing_in("live").granted == {"tokens": 500}
    limits = replica.view.limits(found.key, found.tenant, found.overrides, ("tokens",)).given
    sizes = {each.id: each.limit for each in limits}
    # The tenant's boost doubles its limits, and not its quota.
    assert (sizes["key-bucket.1s"], sizes["shadow-key.1h"], sizes["quota-tokens.month"]) == (
        14,
        2,
        1_000,
    )
