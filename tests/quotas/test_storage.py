"""The books are rewritten every few seconds, which must not swell their tables."""

import uuid

from tests.support.templates import copy_postgres_template
from tidegate._core.quotas import decode_quota
from tidegate._server.db.database import Database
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
