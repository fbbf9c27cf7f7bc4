"""A database that is full or lost is a coded 503, keeps nothing half-written, and can come back."""

import asyncio
import itertools
import subprocess
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress

import psycopg
import pytest
from sqlalchemy import event, select

from tests.proofs.sealed import SealedNode
from tests.support.checks import check_body
from tests.support.postgres_server import Postgres, postgres_program
from tests.support.processes import eventually, program
from tidegate import TidegateError
from tidegate._server.db import engines
from tidegate._server.db.schema import metadata
from tidegate._server.web.background import BACKGROUND_TASK

UNAVAILABLE = (503, "DATABASE_UNAVAILABLE")
NOBODY = "https://nobody.invalid/"
# Half a page more than a WAL segment, so that a table's next page is cut short as on a full disk.
FILE_CAP = 2**20 + 4_096


class Shop(SealedNode):
    """Its clock stands still and its retries and runs wait, so only requests change its rows."""

    async def __aenter__(self):
        await super().__aenter__()
        tenant = await self.new_tenant(caps={"api_keys": 9_999}, workflows={"async": "1/day"})
        self.owner = {"tenant_id": tenant["id"]}
        types = {"event_types": ["paid", "key.created"]}
        webhook = await self.ok("POST", "/v1/webhooks", self.owner | types | {"url": NOBODY})
        workflow = self.owner | types | {"name": "a", "url": NOBODY, "mode": "async"}
        self.workflow = await self.ok("POST", "/v1/workflows", workflow | {"on_limit": "defer"})
        for write in self.writes():
            assert (await write()).status < 300

        async def is_waiting():
            deliveries = await self.ok("GET", f"/v1/webhooks/{webhook['id']}/deliveries")
            runs = await self.ok("GET", "/v1/runs?order=oldest")
            return deliveries["data"][0]["attempts"] and runs["data"][0]["attempts"]

        await eventually(is_waiting)
        return self

    def writes(self):
        """Each of these requests writes to several tables."""

        def usage():
            call = {"at": "2100-01-01T00:00:00Z", "route": "GET /", "allowed": True, "count": 1}
            events = [call | {"key_id": str(uuid.uuid4())} for _ in range(10)]
            body = {"batch_id": str(uuid.uuid4()), "project_id": self.workspace.project_id}
            return self.call("POST", "/v1/ingest", body | {"events": events})

        data = "x" * 1_000
        return [
            lambda: self.call("POST", "/v1/keys", self.owner),
            lambda: self.call("POST", "/v1/events", self.owner | {"type": "paid", "data": data}),
            lambda: self.call("POST", f"/v1/workflows/{self.workflow['id']}/runs", data),
            usage,
        ]

    async def rows(self):
        """Everything but the leases, which workers take and give up by themselves."""
        tables = [table for name, table in metadata.tables.items() if name != "run_queues"]
        async with self.database.read() as connection:
            return {
                table.name: set(map(repr, await connection.execute(select(*_unleased(table)))))
                for table in tables
            }

    async def assert_recovers(self):
        for write in self.writes():
            assert (await write()).status < 300
        assert (await self.call("GET", "/health/ready")).status == 200
        assert (await self.ok("GET", "/v1/audit/verify"))["ok"]
        (webhook,) = (await self.ok("GET", "/v1/webhooks"))["data"]
        events = (await self.ok("GET", "/v1/events?totalCount=true&type=paid"))["meta"]
        keys = (await self.ok("GET", "/v1/keys?totalCount=true"))["meta"]
        expected = events["totalCount"] + keys["totalCount"]
        assert webhook["last_sequence"] == webhook["pending"] == expected

    async def assert_only_checks_work(self):
        for write in self.writes():
            assert (await write()).error == UNAVAILABLE
        assert (await self.call("GET", "/v1/keys")).error == UNAVAILABLE
        assert (await self.call("GET", "/health/ready")).status == 503
        assert (await self.ok("POST", "/v1/ratelimit/check", check_body()))["metered"]


def _unleased(table):
    return [column for column in table.c if "lease" not in column.name]


@asynccontextmanager
async def full_sqlite(folder, clock):
    async def cap(pages):
        async with shop.database.write() as connection:  # There is one writing connection.
            await connection.exec_driver_sql(f"PRAGMA max_page_count={pages}")

    async with Shop(folder, clock.time) as shop:
        await cap(1)  # SQLite raises it to the present size.
        yield shop, lambda: cap(10_000)


@asynccontextmanager
async def full_postgres(folder, clock):
    """No file of this cluster can grow past FILE_CAP, and dead rows fill four tables up to it."""
    server = Postgres()
    small_wal = [postgres_program("pg_resetwal"), "--wal-segsize=1", server.folder / "data"]
    subprocess.run(small_wal, check=True, capture_output=True, **server.popen)
    server.command = [program("prlimit"), f"--fsize={FILE_CAP}", *server.command]
    server.command += ["-c", "autovacuum=off", "-c", "log_min_messages=fatal"]
    with server:
        async with Shop(folder, clock.time, database_url=server.url("postgres")) as shop:
            for table in ("audit_entries", "deliveries", "runs", "usage_rollups"):
                column = metadata.tables[table].c[0].name
                fill = f"""DO $$ DECLARE latest tid := (SELECT max(ctid) FROM {table}); BEGIN
                    FOR n IN 1..50000 LOOP UPDATE {table} SET {column} = {column}
                    WHERE ctid = latest RETURNING ctid INTO latest; END LOOP; END $$"""
                with pytest.raises(subprocess.CalledProcessError) as failure:
                    await asyncio.to_thread(server.sql, fill)
                assert "could not extend file" in failure.value.stderr
            yield shop, lambda: asyncio.to_thread(server.sql, "VACUUM")


@pytest.mark.slow
@pytest.mark.parametrize("full", [full_sqlite, full_postgres])
async def test_a_full_database(full, tmp_path, clock):
    async with full(tmp_path, clock) as (shop, make_room):
        for write in shop.writes():
            for _ in range(200):  # Pages that exist have some room left.
                if (await write()).status >= 300:
                    break
            for _ in range(200):
                before = await shop.rows()
                if (answer := await write()).status >= 300:
                    break
            assert answer.error == UNAVAILABLE
            assert await shop.rows() == before
        assert (await shop.ok("GET", "/v1/keys"))["data"]
        assert (await shop.ok("POST", "/v1/ratelimit/check", check_body()))["metered"]
        await make_room()
        await shop.assert_recovers()


@contextmanager
def cutting_the_connection(shop, admin, step):
    """PostgreSQL ends the session just before a request's statement, or commit, of this number."""
    steps, engine = itertools.count(), shop.database.writer.sync_engine

    def cut(connection, *rest):
        is_write = rest and rest[1].lstrip().startswith(("INSERT", "WITH"))
        if is_write and asyncio.current_task().get_name() != BACKGROUND_TASK:
            written.add(connection)
        if connection in written and next(steps) == step:
            pid = connection.connection.driver_connection.info.backend_pid
            admin.execute("SELECT pg_terminate_backend(%s)", [pid])
            while admin.execute("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]).rowcount:
                pass

    written = set()
    for name in ("before_cursor_execute", "commit"):
        event.listen(engine, name, cut)
    try:
        yield
    finally:
        for name in ("before_cursor_execute", "commit"):
            event.remove(engine, name, cut)


@pytest.mark.slow
async def test_a_connection_lost_at_any_step_of_a_write(tmp_path, clock, postgres):
    url = postgres.new_database()
    async with Shop(tmp_path, clock.time, database_url=url) as shop:
        with psycopg.connect(url, autocommit=True) as admin:
            for write in shop.writes():
                before = await shop.rows()
                for step in range(50):
                    with cutting_the_connection(shop, admin, step):
                        answer = await write()
                    if answer.status < 300:
                        break
                    assert answer.error == UNAVAILABLE
                    assert await shop.rows() == before
                assert answer.status < 300 and step >= 2
        await shop.assert_recovers()


async def test_postgres_loses_its_tables_and_gets_them_back(tmp_path, clock, postgres):
    url = postgres.new_database()
    async with Shop(tmp_path, clock.time, database_url=url) as shop:
        name, before = url.rpartition("/")[2], await shop.rows()
        await asyncio.to_thread(postgres.sql, "ALTER SCHEMA public RENAME TO lost", name)
        await shop.assert_only_checks_work()
        await asyncio.to_thread(postgres.sql, "ALTER SCHEMA lost RENAME TO public", name)
        assert await shop.rows() == before
        await shop.assert_recovers()


@pytest.mark.slow
async def test_postgres_stops_answering(tmp_path, clock, postgres, monkeypatch):
    url = postgres.new_database()
    async with Shop(tmp_path, clock.time, database_url=url) as shop:
        before = await shop.rows()
        with monkeypatch.context() as patch:
            for name in ("CONNECT_TIMEOUT_SECONDS", "STATEMENT_TIMEOUT_SECONDS"):
                patch.setattr(engines, name, 1)
            await _end_sessions(postgres, url)
            await eventually(lambda: _opens_a_connection(shop))
            postgres.freeze()
            try:
                async with asyncio.timeout(20):
                    answers = await asyncio.gather(*(write() for write in shop.writes()))
            finally:
                postgres.thaw()
        assert [answer.error for answer in answers] == [UNAVAILABLE] * 4
        await _end_sessions(postgres, url)
        assert await shop.rows() == before
        await shop.assert_recovers()


async def _end_sessions(postgres, url):
    """New connections take new time-outs. Closing a running node's pools would leak some."""
    statement = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = '{}'"
    await asyncio.to_thread(postgres.sql, statement.format(url.rpartition("/")[2]))


async def _opens_a_connection(shop):
    with suppress(TidegateError):
        async with shop.database.write():
            return True


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_the_sqlite_file_goes_and_comes_back(tmp_path, clock, is_replaced):
    async with Shop(tmp_path, clock.time) as shop:
        file, before = tmp_path / "data/tidegate.db", await shop.rows()
        away = file.rename(tmp_path / "away.db")
        if is_replaced:
            file.touch()
        await shop.assert_only_checks_work()
        assert file.exists() == is_replaced
        away.replace(file)
        assert await shop.rows() == before
        await shop.assert_recovers()
