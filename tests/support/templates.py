"""Migrated databases to copy, since migrating one costs more than most tests do."""

import tempfile
from functools import cache
from pathlib import Path

from tests.support.tidegate_server import migrate_and_run
from tidegate._server.settings import Settings


def _migrate(url):
    async def nothing(_):
        pass

    migrate_and_run(Settings(database_url=url), nothing)


@cache
def _sqlite_template():
    with tempfile.TemporaryDirectory() as folder:
        _migrate(f"sqlite:///{folder}/template.db")
        return Path(folder, "template.db").read_bytes()


@cache
def _postgres_template(postgres):
    _migrate(url := postgres.new_database())
    return url.rpartition("/")[2]


def copy_sqlite_template(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_sqlite_template())


def copy_postgres_template(postgres):
    """The new database's URL."""
    return postgres.new_database(_postgres_template(postgres))
