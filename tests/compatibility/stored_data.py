"""Samples of everything that Tidegate stores, a folder for each release that changed a format.

`python -m tests.compatibility.stored_data RELEASE` writes that release's folder, or with
`--counters` only its counters. Never edit a released one.
The keys and secrets in them were made for the sample, and open nothing else.
"""

import asyncio
import gzip
import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from tests.operations.deployment import fill
from tests.support.checks import left, limit, operation
from tests.support.clock import Clock
from tests.support.postgres_server import Postgres, postgres_program
from tests.support.redis_server import Redis
from tidegate._core.limits import Quota
from tidegate._core.quotas import Billing
from tidegate._core.subjects import (
    address_namespace,
    canonical,
    library_namespace,
    project_namespace,
)
from tidegate._core.verdict import verdict_fields, verdict_of
from tidegate._counters.opening import open_store
from tidegate._counters.saved import save_counters

STORED = Path(__file__).with_name("stored")
_OF_0_1 = limit(70), limit(5_000, 3_600_000, id="b", scope="tenant", algorithm="fixed")
_OF_A_QUOTA = {"window_ms": 0, "algorithm": "calendar", "scope": "tenant"}
_BILLING = Billing(anchor_ms=1_706_693_400_000, generation=5, granted={"tokens": 99 * 10**12})
LIMITS = {
    "0.1.0": _OF_0_1,
    "0.2.0": (
        *_OF_0_1,
        limit(70 * 10**12, id="c", unit="tokens"),
        limit(10**14, id="d" * 64, unit="tokens", algorithm="fixed"),
        limit(7, id="e", algorithm="bucket", burst=80),
        limit(30, id="f", shadow=True),
        limit(90, id="h", algorithm="calendar", period="month", anchor="2024-01-31T09:30:00Z"),
        Quota(id="quota.week", limit=20, overage="allow", period="week", **_OF_A_QUOTA),
        Quota(
            id="quota-tokens.month", limit=10**12, unit="tokens", takes_credits=True, **_OF_A_QUOTA
        ),
    ),
}
SUBJECTS = [
    {"namespace": project_namespace("w", "p", "live"), "tenant": "t", "key": "k"},
    {"namespace": library_namespace("a shop"), "tenant": "Zoë: {x}", "key": canonical("k" * 99)},
    {"namespace": address_namespace(library_namespace("shop")), "tenant": None, "key": "é" * 20},
]


def check(store, *limits, **options):
    return verdict_of(store.run(replace(operation(*limits, **options), billing=_BILLING)))


def charge(store, release, cost, subject):
    return check(store, *LIMITS[release], cost=cost, amounts={"tokens": cost * 10**12}, **subject)


SLOTS = limit(1, 0, id="g", algorithm="concurrent")
HELD = {"id": "0" * 24, "key": "holder", "amounts": {"tokens": 5 * 10**12}}


def after_a_cancel(store, release):
    """What is left before and after the sample's open reservation is cancelled."""
    limits, peek = (*LIMITS[release], SLOTS), {"key": "holder", "amounts": {"tokens": 0}, "cost": 0}
    before = check(store, *limits, **peek)
    check(store, *limits, kind="cancel", **HELD)
    return [left(before), left(check(store, *limits, **peek))]


def denials(store, release):
    """Verdicts whose waits depend on each counter's older entries too."""
    verdicts = [charge(store, release, 60, subject) for subject in SUBJECTS]
    fields = [verdict_fields(verdict) for verdict in verdicts]
    return [[each["retry_after_ms"], [s.remaining for s in each["limits"]]] for each in fields]


def _write_counters(target, scratch):
    clock = Clock()
    with Redis(scratch) as redis:
        stores = [open_store(url, "closed", 10, clock.time) for url in ("memory://", redis.url)]
        for cost in range(1, 8):
            clock.advance(1_500)
            for store in stores:
                for subject in SUBJECTS:
                    charge(store, target.name, cost, subject)
        for store in stores:  # A reset leaves its mark between the two reservations.
            for holder in ("1" * 24, HELD["id"]):
                check(store, *LIMITS[target.name], kind="reset", key=HELD["key"])
                limits = (*LIMITS[target.name], *[SLOTS] * (holder == HELD["id"]))
                check(store, *limits, kind="reserve", lease_ms=60_000, **HELD | {"id": holder})
        save_counters(stores[0], target / "counters.bin")
        names = sorted(name.decode() for name in redis.call("KEYS", "*"))
        values = {name: redis.call("GET", name).hex() for name in names if not name.endswith("c64")}
        slots = {
            name: {
                holder.decode(): int(redis.call("ZSCORE", name, holder))
                for holder in redis.call("ZRANGE", name, 0, -1)
            }
            for name in names
            if name not in values
        }
        stores[1].close()
    _write_json(
        target / "counters.json",
        now_ms=clock(),
        denials=denials(stores[0], target.name),
        redis=values,
        redis_slots=slots,
        cancel=after_a_cancel(stores[0], target.name),
    )


def _write_databases(target, scratch):
    path = scratch / "tidegate.db"
    facts = asyncio.run(fill(scratch, Clock(), f"sqlite:///{path}"))
    _write_json(target / "feed.json", **facts["metered"]["feed"])
    _write_json(target / "sqlite.json", **facts)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")
    (target / "sqlite.db.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    with Postgres() as postgres:
        url = postgres.new_database()
        _write_json(target / "postgres.json", **asyncio.run(fill(scratch, Clock(), url)))
        dump = [postgres_program("pg_dump"), "--no-owner", url]
        sql = subprocess.run(dump, check=True, capture_output=True).stdout
    # An older psql doesn't know the \restrict lines of a newer pg_dump.
    kept = [
        line for line in sql.splitlines(True) if not line.startswith((b"\\restr", b"\\unrestr"))
    ]
    (target / "postgres.sql.gz").write_bytes(gzip.compress(b"".join(kept), mtime=0))


def _write_json(path, **fields):
    path.write_text(json.dumps(fields, sort_keys=True) + "\n")


if __name__ == "__main__":
    folder = STORED / sys.argv[1]
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _write_counters(folder, Path(scratch))
        if "--counters" not in sys.argv:
            _write_databases(folder, Path(scratch))
