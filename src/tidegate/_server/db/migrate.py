"""Brings a database's schema up to this release."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from tidegate._core.errors import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.engines import (
    allowing_long_statements,
    is_refused_connection,
    lock_installation,
)
from tidegate._server.db.migrations.additions import Addition
from tidegate._server.db.online import add_online, until_locked, wait_briefly_for_locks

_MIGRATIONS = Path(__file__).with_name("migrations")


async def migrate(database: Database) -> tuple[str | None, str | None]:
    """Returns the schema's version before and after.

    The version changes in one transaction, in one process. Whatever an interrupted migration has
    added before that makes no difference to the release that wrote the database.
    """
    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)

    async def upgrade() -> tuple[str | None, str | None]:
        async with database.write() as connection, allowing_long_statements(connection):
            await lock_installation(connection)
            await wait_briefly_for_locks(connection)
            return await connection.run_sync(_upgrade, config, scripts)

    try:
        if database.writer.dialect.name == "postgresql":
            async with database.write() as connection:
                additions = await connection.run_sync(_pending_additions, scripts)
            if additions:
                await add_online(database, additions)
        return await until_locked(upgrade, "a table that it changes or refers to")
    except DBAPIError as error:
        raise _refusal(error) from error
    except TidegateError as error:
        if is_refused_connection(error.__cause__):
            raise _refusal(error.__cause__) from error.__cause__
        raise


def _refusal(error: BaseException | None) -> TidegateError:
    cause = " ".join(str(getattr(error, "orig", error)).split())
    return TidegateError(
        "CONFLICT",
        f"The database could not be migrated: {cause}. "
        "Check TIDEGATE_DATABASE_URL, and that its user may create tables.",
    )


def _version(connection: Connection, scripts: ScriptDirectory) -> str | None:
    before = MigrationContext.configure(connection).get_current_revision()
    if before and before not in {script.revision for script in scripts.walk_revisions()}:
        raise TidegateError(
            "CONFLICT",
            f"The database has schema version {before}, from a newer release of Tidegate or from "
            "another application. Upgrade Tidegate, or give it a database of its own.",
        )
    return before


def _pending_additions(connection: Connection, scripts: ScriptDirectory) -> list[Addition]:
    """Returns what the migrations that have yet to run add to tables, oldest first."""
    before = _version(connection, scripts)
    pending = list(scripts.iterate_revisions("head", before)) if before else []
    return [each for script in pending[::-1] for each in getattr(script.module, "ADDITIONS", ())]


def _upgrade(
    connection: Connection, config: Config, scripts: ScriptDirectory
) -> tuple[str | None, str | None]:
    before = _version(connection, scripts)
    config.attributes["connection"] = connection
    command.upgrade(config, "head")
    return before, scripts.get_current_head()
