"""PostgreSQL as providers hand it out: their URLs, their settings and their poolers."""

import asyncio
import os
import shutil
import sqlite3
import ssl
from datetime import UTC, datetime

import pytest
import trustme
from sqlalchemy import literal, select, text

from tests.outbox.shops import TENANT, Shop
from tests.support.cli import run
from tests.support.node import Node
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres_server import Postgres
from tests.support.processes import eventually, free_port
from tests.support.receiver import Receiver
from tidegate import TidegateError
from tidegate._cli.outbox.store import OutboxStore
from tidegate._server.db.database import Database
from tidegate._server.db.migrate import migrate
from tidegate._server.db.schema import Moment
from tidegate._server.db.urls import check_database_url


@pytest.fixture(scope="module")
def hosted():
    """A server that wants TLS and a password from the user `shop`, and has an outbox."""
    server, authority = Postgres(), trustme.CA()
    server.ca, key = server.folder / "ca.pem", server.folder / "server.pem"
    authority.cert_pem.write_to_path(server.ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
    key.chmod(0o600)
    shutil.chown(key, server.folder.owner())
    (server.folder / "data/pg_hba.conf").write_text(
        "local all all trust\nhost all tidegate all trust\nhostssl all shop all scram-sha-256\n"
    )
    server.command += ["-l", "-c", f"ssl_cert_file={key}", "-c", f"ssl_key_file={key}"]
    with server:
        server.sql("CREATE USER shop SUPERUSER PASSWORD 'p@ss/w?rd'")
        with Shop(server.url("postgres")) as shop:
            shop.create_tables().emit(TENANT)
        yield server


@pytest.fixture
def fill(hosted, monkeypatch):
    """Fills in a URL. The system's authorities, as Python finds them, become the test's one."""
    paths = ssl.get_default_verify_paths()._replace(cafile=str(hosted.ca), capath=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(variable, "")  # So that it is put back afterwards.
        del os.environ[variable]
    login, host = "shop:p%40ss%2Fw%3Frd", f"127.0.0.1:{hosted.port}"
    return lambda url: url.format(
        url=f"postgresql://{login}@{host}/postgres",
        login=login,
        host=host,
        down=f"127.0.0.1:{free_port()}",
        server=hosted,
    )


async def ask(url, query):
    async with Database(check_database_url(url)) as database, database.read() as connection:
        return await connection.scalar(query)


@pytest.mark.parametrize(
    "url",
    [
        "{url}?sslmode=require&channel_binding=require",
        "{url}?connect_timeout=10&application_name=shop&keepalives_idle=30&gssencmode=disable",
        "{url}?sslrootcert=system",
        "{url}?sslmode=verify-full&sslrootcert={server.ca}",
        "{url}?options=-c%20work_mem%3D8MB&search_path=public,%20other",
        "{url}?pgbouncer=true&connection_limit=1&supa=base-pooler.x",
        "{url}?ssl=true&client_encoding=LATIN1",
        "postgres://{login}@{down},{host}/postgres?target_session_attrs=read-write",
        "postgresql+asyncpg://{login}@{host}/postgres?ssl=require&prepared_statement_cache_size=0",
        "postgresql:///postgres?host={server.folder}&port={server.port}&user=shop",
        "host=127.0.0.1 port={server.port} dbname=postgres user=shop password='p@ss/w?rd'",
    ],
)
def test_a_url_works_as_it_is_pasted_in_the_server_and_the_relay(fill, url):
    assert asyncio.run(ask(fill(url), text("SELECT current_user || '✓'"))) == "shop✓"
    with OutboxStore(fill(url)) as outbox:
        assert outbox.status()["waiting"] == 1


async def test_an_option_that_libpq_does_not_know_is_a_setting(fill):
    url = fill("{url}?options=-c%20work_mem%3D8MB&search_path=a,%20b")
    query = text("SELECT current_setting('work_mem') || ' ' || current_setting('search_path')")
    assert await ask(url, query) == "8MB a, b"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{url}?sslaccept=strict", "sslaccept"),
        ("{url}?sslmode=no-verify", "sslmode"),
        ("{url}?sslmode", "name=value"),
        ("{url}?sslmode=disable", "pg_hba.conf"),
        ("host=127.0.0.1 password=hunter2 pool=5", '"pool"'),
        ("postgresql://shop:hunter2@{host}/postgres", "password authentication failed"),
        ("postgresql://shop:hunter2/x@{host}/postgres", "percent-encode"),
        ("postgresql://shop:x@hunter2@{host}/postgres", "percent-encode"),
        ("postgresql://shop:hunter2%zz@{host}/postgres", "percent-encode"),
        ("jdbc:postgresql://{host}/postgres?password=hunter2", "must start with postgresql://"),
    ],
)
def test_what_cannot_be_honoured_is_named(fill, monkeypatch, caplog, url, cause):
    monkeypatch.setenv("TIDEGATE_DATABASE_URL", fill(url))
    monkeypatch.setenv("TIDEGATE_OUTBOX_DATABASE_URL", fill(url))
    for command in ("migrate", "outbox status"):
        with pytest.raises(TidegateError, match=cause) as raised:
            run(command)
        assert raised.value.code in ("VALIDATION_FAILED", "CONFLICT")
        assert "hunter2" not in str(raised.value) + caplog.text


def test_a_server_that_is_down_is_an_outage_for_the_relay():
    url = f"postgresql://shop@127.0.0.1:{free_port()}/shop"
    with OutboxStore(url) as outbox, pytest.raises(TidegateError, match="DATABASE_UNAVAILABLE"):
        outbox.status()


async def test_times_do_not_depend_on_the_servers_zone_or_style(fill):
    url, at = fill("{url}?TimeZone=Asia/Kathmandu&DateStyle=German"), datetime.now(UTC)
    found = await ask(url, select(literal(at, Moment)))
    assert (found, found.tzinfo) == (at, UTC)


async def test_a_statement_that_nobody_waits_for_is_stopped(hosted, monkeypatch):
    def sleepers():
        return hosted.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    monkeypatch.setattr("tidegate._server.db.postgres._CANCEL_SECONDS", 30)
    asking = asyncio.create_task(ask(hosted.url("postgres"), text("SELECT pg_sleep(200)")))
    await eventually(lambda: sleepers() == "1")
    asking.cancel()
    await asyncio.wait([asking])
    await eventually(lambda: sleepers() == "0")


@pytest.mark.slow
async def test_two_nodes_and_the_relay_work_behind_a_transaction_pooler(hosted, tmp_path):
    with PgBouncer(hosted) as pooler:
        url = pooler.pooled(hosted.new_database())
        settings = {"database_url": url, "outbound_allow": "127.0.0.1"}
        async with (
            Receiver() as receiver,
            Node(tmp_path / "a", **settings) as first,
            Node(tmp_path / "b", workspace=first.workspace, **settings) as second,
        ):
            tenant = await first.new_tenant(caps={"api_keys": 99})
            owner = {"tenant_id": tenant["id"]}
            webhook = owner | {"url": receiver.url, "event_types": ["paid"]}
            await second.ok("POST", "/v1/webhooks", webhook)

            async def use(node):
                assert (await node.verify(await node.new_key(tenant)))["valid"]
                await node.ok("POST", "/v1/events", owner | {"type": "paid", "data": {}})
                await node.ok("GET", "/v1/keys")

            await asyncio.gather(*map(use, [first, second] * 10))
            await receiver.got(20)
            assert receiver.sequences() == list(range(1, 21))
            assert (await second.ok("GET", "/v1/audit/verify"))["ok"]

        def look_often():
            with OutboxStore(pooler.pooled(hosted.url("postgres"))) as outbox:
                return [len(outbox.waiting(10, None)) for _ in range(20)]

        assert await asyncio.gather(*map(asyncio.to_thread, [look_often] * 2)) == [[1] * 20] * 2


async def test_a_sqlite_that_is_too_old_is_refused_at_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(TidegateError, match=r"has SQLite 3\.34\.1, and Tidegate needs 3\.35"):
        await migrate(Database(f"sqlite:///{tmp_path}/tidegate.db"))
    assert not list(tmp_path.iterdir())
