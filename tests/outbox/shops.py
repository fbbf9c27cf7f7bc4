"""A vendor's application: its database, and programs of its own that write to it."""

import subprocess
import sys
import textwrap

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from tidegate.outbox import emit, outbox_table

TENANT = "5f0c2f0e-7a54-4c57-9d0b-3a1c6f1e8b42"

metadata = sa.MetaData()
ORDERS = sa.Table("orders", metadata, sa.Column("name", sa.Text))
OUTBOX = outbox_table(metadata)

# Each program runs as if the packages that it must not need were not installed.
_SQLALCHEMY = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["django", "greenlet", "pydantic", "tidegate._server"]))
from sqlalchemy import create_engine
from tidegate.outbox import emit
engine = create_engine({url!r})
"""
_DJANGO = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["sqlalchemy", "pydantic", "tidegate._server"]))
from tidegate.django import emit
import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
settings.configure(**{settings!r})
django.setup()
"""


class Shop:
    def __init__(self, url):
        self.url = url
        self.sync_url = url.replace("postgresql:", "postgresql+psycopg:")
        self.engine = sa.create_engine(self.sync_url, poolclass=sa.NullPool)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.engine.dispose()

    def create_tables(self):
        metadata.create_all(self.engine)
        return self

    def async_engine(self):
        url = self.url.replace("postgresql:", "postgresql+asyncpg:")
        url = url.replace("sqlite:", "sqlite+aiosqlite:")
        return create_async_engine(url, poolclass=sa.NullPool)

    def rows(self, table=OUTBOX):
        with self.engine.connect() as connection:
            return connection.execute(table.select().order_by(table.c[0])).all()

    def emit(self, tenant_id, count=1, **fields):
        """Commit events, and return their ids."""
        fields = {"tenant_id": tenant_id, "type": "order.placed"} | fields
        with self.engine.begin() as connection:
            return [emit(connection, **{"data": {"n": n}} | fields) for n in range(count)]

    def run_sqlalchemy(self, code):
        return _run(_SQLALCHEMY.format(url=self.sync_url), code)

    def run_django(self, code, alias="default", **settings):
        url = self.engine.url
        backend = {"sqlite": "sqlite3"}.get(url.get_backend_name(), "postgresql")
        database = {"ENGINE": f"django.db.backends.{backend}", "NAME": url.database}
        database |= {"USER": url.username, "HOST": url.host, "PORT": url.port}
        unused = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        databases = {"default": unused, alias: database}
        settings = {"DATABASES": databases, "INSTALLED_APPS": ["tidegate.django"]} | settings
        return _run(_DJANGO.format(settings=settings), code)


def _run(start, code):
    command = [sys.executable, "-uWerror", "-c", start + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)
