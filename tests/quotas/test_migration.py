"""A database of release 0.1 gains the books, and keeps every row that it had."""

import gzip
import json
import subprocess
from collections import Counter

from sqlalchemy import inspect

from tests.compatibility.stored_data import STORED
from tests.quotas.conftest import Customer
from tests.support.node import Node
from tests.support.postgres_server import postgres_program
from tidegate._server.db.database import Database
from tidegate._server.db.migrate import migrate
from tidegate._server.db.urls import sqlite_path
from tidegate._server.features.workspaces.service import NewWorkspace

RELEASE = STORED / "0.1.0"


def load_release(url):
    """Fills the database with the release's sample, and returns the facts about that."""
    if path := sqlite_path(url):
        path.write_bytes(gzip.decompress((RELEASE / "sqlite.db.gz").read_bytes()))
    else:
        load = [postgres_program("psql"), "-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-", url]
        dump = gzip.decompress((RELEASE / "postgres.sql.gz").read_bytes())
        subprocess.run(load, input=dump, check=True)
    return json.loads((RELEASE / f"{'sqlite' if path else 'postgres'}.json").read_text())


def columns_by_table(connection):
    schema = inspect(connection)
    tables = set(schema.get_table_names()) - {"alembic_version"}
    return {table: [each["name"] for each in schema.get_columns(table)] for table in tables}


async def rows_by_table(database, columns):
    found = {}
    async with database.read() as connection:
        for table, names in columns.items():
            listed = ", ".join(f'"{name}"' for name in names)
            rows = await connection.exec_driver_sql(f"SELECT {listed} FROM {table}")
            found[table] = Counter(map(repr, rows))
    return found


async def test_the_migration_keeps_every_row_and_an_old_tenant_can_buy_a_quota(
    database_url, tmp_path, clock
):
    facts = load_release(database_url)
    async with Database(database_url) as database:
        async with database.read() as connection:
            columns = await connection.run_sync(columns_by_table)
        before = await rows_by_table(database, columns)
        assert all(before[table] for table in ("tenants", "api_keys", "usage_rollups", "events"))
        await migrate(database)
        assert await rows_by_table(database, columns) == before

    clock.ms, workspace = facts["now_ms"], NewWorkspace(**facts["workspace"])
    async with Node(tmp_path, clock.time, workspace, database_url=database_url) as node:
        key = next(key for key, problem in facts["keys"].items() if problem is None)
        customer = Customer(node, facts["tenant"], {"key": key})
        await customer.edit(quotas="1/month")
        await customer.grant(2)
        assert await customer.calls(4) == 3
        assert await customer.splits() == [(1, 2, 0)]
