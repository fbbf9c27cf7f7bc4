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
from tidegate._server.db.engines import lock_installation

_MIGRATIONS = Path(__file__).with_name("migrations")


async def migrate(database: Database) -> tuple[str | None, str | None]:
    """The schema's version before and after. All of it happens or none, in one process."""
    try:
        async with database.write() as connection:
            await lock_installation(connection)
            return await connection.run_sync(_upgrade)
    except (DBAPIError, ValueError) as error:  # The second is for a URL's option.
        raise TidegateError(
            "CONFLICT",
            f"The database could not be migrated: {getattr(error, 'orig', error)}. "
            "Check TIDEGATE_DATABASE_URL, and that its user may create tables.",
        ) from error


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
