"""A database of release 0.1 is migrated while a real node of that release serves from it."""

import asyncio
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import tidegate._server.app  # noqa: F401  (it imports every feature's tables)
from tests.support import released
from tests.support.checks import check_body
from tests.support.pgbouncer import PgBouncer
from tests.support.processes import wait_until
from tests.support.project import Project
from tests.support.tidegate_server import TIDEGATE, environment
from tidegate._server.db import migrate as schema
from tidegate._server.db.database import Database
from tidegate._server.db.schema import metadata

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ROWS = 1_000_000
FILL_USAGE = f"""
    INSERT INTO usage_rollups
    SELECT %s, 'live', 1, (1000 + n / 1000)::text, now_minute - 1000 + mod(n, 1000), 'key',
        'GET /', '', 1, 0, 1
    FROM generate_series(1, {ROWS}) AS n,
        cast(extract(epoch FROM now()) / 60 AS bigint) now_minute"""
WAITING = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE %s"""


def assert_has_this_schema(url):
    def differences(connection):
        invalid = "SELECT indexrelid::regclass FROM pg_index WHERE NOT indisvalid"
        found = compare_metadata(MigrationContext.configure(connection), metadata)
        return found + connection.exec_driver_sql(invalid).all()

    async def compare():
        async with Database(url) as database, database.read() as connection:
            return await connection.run_sync(differences)

    assert asyncio.run(compare()) == []


@contextmanager
def migrating(folder, url):
    env = environment(folder, database_url=url)
    with subprocess.Popen([TIDEGATE, "migrate"], env=env) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def repeated(call):
    """Calls it for as long as the block lasts, and then raises what it raised."""

    def repeat():
        while not is_over.wait(0.05):
            call()

    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        calling = thread.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
            calling.result()


def test_an_old_node_serves_through_a_long_and_interrupted_migration(tmp_path, postgres, redis):
    url = postgres.new_database()
    settings = {"database_url": url, "redis_url": redis.url, "store_timeout_ms": 30_000}
    with (
        released.Server(tmp_path, **settings) as node,
        psycopg.connect(url, autocommit=True) as watcher,
        psycopg.connect(url) as other,
    ):
        project, rounds = Project(node, {"default": {"limits": "1000000/day"}}), []
        watcher.execute(FILL_USAGE, [str(uuid.uuid4())])

        def use_every_table():
            """A new key is in no cache, so the node has to read the database to verify it."""
            assert project.verify(project.new_key())["verdict"]["metered"]
            assert node.ok("POST", "/v1/ratelimit/check", check_body())["metered"]
            event = {"at": datetime.now(UTC).isoformat(), "route": "GET /", "allowed": True}
            event["count"] = 1
            batch = {"batch_id": str(uuid.uuid4()), "project_id": project.id, "events": [event]}
            node.ok("POST", "/v1/ingest", batch)
            rounds.append(batch)

        def await_service_during(statement):
            (waiting,) = wait_until(lambda: watcher.execute(WAITING, [statement]).fetchone(), 120)
            target = len(rounds) + 3
            wait_until(lambda: len(rounds) >= target)
            return waiting

        with repeated(use_every_table):
            # An open write keeps a later index than usage's from being finished.
            other.execute("DELETE FROM audit_entries WHERE false")
            with migrating(tmp_path, url):
                builder = await_service_during("CREATE INDEX%audit_entries%")
            watcher.execute("SELECT pg_terminate_backend(%s, 30000)", [builder])
            other.rollback()
            released.cli(tmp_path, "migrate", **settings)  # An old node could still start.

            # A backup holds this lock, which no new column can be added past.
            other.execute("LOCK usage_rollups IN ACCESS SHARE MODE")
            with migrating(tmp_path, url) as first, migrating(tmp_path, url) as second:
                await_service_during("ALTER TABLE usage_rollups%")
                other.rollback()
                assert (first.wait(120), second.wait(120)) == (0, 0)
        use_every_table()
        stored = "SELECT sum(allowed) FROM usage_rollups WHERE span = 1 AND route = 'GET /'"
        assert watcher.execute(stored).fetchone() == (ROWS + len(rounds),)
    assert_has_this_schema(url)


def test_only_additions_lock_a_table_against_its_readers(tmp_path, postgres, monkeypatch):
    """This fails for a migration that alters a table without listing that in `ADDITIONS`."""

    async def add_and_then_read_every_table(*arguments):
        await add_online(*arguments)
        tables = reader.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        reader.execute(f"LOCK {', '.join(name for (name,) in tables)} IN ACCESS SHARE MODE")

    async def migrate(url):
        async with asyncio.timeout(60), Database(url) as database:
            return await schema.migrate(database)

    url, add_online = postgres.new_database(), schema.add_online
    released.cli(tmp_path, "migrate", database_url=url)
    monkeypatch.setattr(schema, "add_online", add_and_then_read_every_table)
    with psycopg.connect(url) as reader, PgBouncer(postgres) as pooler:
        assert asyncio.run(migrate(pooler.pooled(url)))[0] == "0005"
        assert reader.info.transaction_status.name == "INTRANS"
    assert_has_this_schema(url)
