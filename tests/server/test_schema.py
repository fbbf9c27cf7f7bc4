import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

import tidegate._server.app  # noqa: F401  (it imports every feature's tables)
from tidegate import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.migrate import migrate
from tidegate._server.db.schema import metadata


async def test_migrations_build_the_schema_that_the_code_expects(database_url):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), metadata)

    async with Database(database_url) as database:
        before, head = await migrate(database)
        assert before is None
        assert await migrate(database) == (head, head)
        async with database.read() as connection:
            assert await connection.run_sync(differences) == []


async def test_racing_migrations_run_once(database_url):
    async def run():
        async with Database(database_url) as database:
            return await migrate(database)

    results = await asyncio.gather(*(run() for _ in range(4)))
    assert [before for before, _ in results].count(None) == 1


async def test_a_refused_migration_names_its_cause(postgres):
    url = postgres.new_database()
    postgres.sql("CREATE TABLE projects (id int)", url.rpartition("/")[2])
    for given, cause in ((url, "already exists"), (url + "?sslmode=maybe", "sslmode")):
        async with Database(given) as database:
            with pytest.raises(TidegateError, match=f"{cause}.*TIDEGATE_DATABASE_URL"):
                await migrate(database)


async def test_a_newer_schema_is_refused(database_url):
    async with Database(database_url) as database:
        await migrate(database)
        async with database.write() as connection:
            await connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        with pytest.raises(TidegateError, match="9999, from a newer release"):
            await migrate(database)
