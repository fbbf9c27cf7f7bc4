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

_MIGRATIONS = Path(__file__).with_name("migrations")


async def migrate(database: Database) -> tuple[str | None, str | None]:
    """The schema's version before and after. All of it happens or none, in one process."""
    try:
        async with database.write() as connection, allowing_long_statements(connection):
            await lock_installation(connection)
            return await connection.run_sync(_upgrade)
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


def _upgrade(connection: Connection) -> tuple[str | None, str | None]:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    before = MigrationContext.configure(connection).get_current_revision()
    if before and before not in {script.revision for script in scripts.walk_revisions()}:
        raise TidegateError(
            "CONFLICT",
            f"The database has schema version {before}, from a newer release of Tidegate or from "
            "another application. Upgrade Tidegate, or give it a database of its own.",
        )
    command.upgrade(config, "head")
    return before, scripts.get_current_head()
