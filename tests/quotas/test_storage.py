"""The books are rewritten every few seconds, which must not swell their tables."""

import asyncio
import uuid

import pytest

from tests.support.postgres_server import Postgres
from tests.support.processes import wait_until
from tests.support.templates import copy_postgres_template
from tidegate._core.quotas import decode_quota
from tidegate._server.db.database import Database
from tidegate._server.db.migrate import migrate
from tidegate._server.features.quotas.books import (
    BalanceEntry,
    Payer,
    PeriodEntry,
    post_balances,
    post_periods,
)

QUOTA = decode_quota({"limit": 100, "period": "day"})
IDS = [str(uuid.UUID(int=number)) for number in range(400)]
PAYERS = [Payer(IDS[0], IDS[0], "live", tenant) for tenant in IDS]


async def post_a_call_each(database):
    """Returns the size of the two tables afterwards, with their indexes."""
    async with database.write() as connection:
        periods = [PeriodEntry(each, QUOTA, 0, 1, 0, (1, 0, 1, 0, 0, 0)) for each in PAYERS]
        await post_periods(connection, periods, 0)
        await post_balances(connection, [BalanceEntry(each, "", (1, 0)) for each in PAYERS])
        sizes = "pg_total_relation_size('quota_periods'), pg_total_relation_size('credit_balances')"
        return (await connection.exec_driver_sql(f"SELECT {sizes}")).one()


async def test_postings_do_not_swell_the_tables_on_postgres(postgres):
    async with Database(copy_postgres_template(postgres)) as database:
        first, *_, last = [await post_a_call_each(database) for _ in range(8)]
    # A vacuum may add its maps meanwhile. With full pages, each table would more than double.
    assert last[0] < 1.5 * first[0] and last[1] < 1.5 * first[1]


@pytest.mark.slow
async def test_a_running_autovacuum_does_not_hold_up_the_migration():
    with Postgres() as postgres:
        url = postgres.new_database()
        name = url.rpartition("/")[2]
        async with Database(url) as database:
            await migrate(database)
            slowly = "autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1"
            postgres.sql(f"ALTER TABLE quota_periods SET ({slowly}, fillfactor = 100)", name)
            for _ in range(20):
                await post_a_call_each(database)
            postgres.sql("UPDATE alembic_version SET version_num = '0011'", name)
            postgres.sql("ALTER SYSTEM SET autovacuum_naptime = 1")
            postgres.sql("SELECT pg_reload_conf()")
            vacuums = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'autovacuum%quota_periods'"
            wait_until(lambda: postgres.sql(vacuums))
            before, _ = await asyncio.wait_for(migrate(database), 20)
    assert before == "0011"
