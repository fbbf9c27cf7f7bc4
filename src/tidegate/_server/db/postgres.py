"""Connects to PostgreSQL through libpq, so that it takes the URLs that psql does.

Behind a pooler, a connection keeps no state from one transaction to the next.
"""

import asyncio
import os
import re
import select
import ssl
import time
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg import pq, waiting
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import TextLoader

_CANCEL_SECONDS = 0.25
_TRUSTED_SECONDS = 1.0

_LIBPQ_OPTIONS = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"requiressl"}
# These are the names that asyncpg's URLs use for libpq's options.
_ALIASES = {"ssl": "sslmode", "database": "dbname"}
# Providers and applications add these for the pool or statement cache of some other client.
_FOR_OTHER_CLIENTS = {
    *("pgbouncer", "connection_limit", "pool_timeout", "supa", "workaround"),
    *("prepare_threshold", "prepared_statement_cache_size", "statement_cache_size"),
}
_UNREADABLE = "is not a PostgreSQL URL; check the host and port, and percent-encode the password"

T = TypeVar("T")


def read_url(url: str) -> dict[str, Any]:
    """Returns libpq's parameters for a URL, or for a string such as `host=db dbname=shop`.

    An option that libpq does not know, such as `search_path`, becomes a setting of the session.
    Raises ValueError, without repeating a URL that may hold a password.
    """
    settings: list[str] = []
    if url.startswith(("postgresql://", "postgres://")):
        url, settings = _without_settings(url)
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError) as error:
        unknown = re.match(r'invalid connection option "\w+"', str(error))
        raise ValueError(f"has an {unknown[0]}" if unknown else _UNREADABLE) from None
    # The rest of a password that holds a bare @ or / is read as the host or the port.
    hosts, ports = (str(parameters.get(name, "")) for name in ("host", "port"))
    if re.search(r"(^|,)[^/@,][^,]*@", hosts) or not re.fullmatch("[0-9,]*", ports):
        raise ValueError(_UNREADABLE)
    if settings:
        parameters["options"] = " ".join([str(parameters.get("options", "")), *settings]).strip()
    return parameters


def _without_settings(url: str) -> tuple[str, list[str]]:
    """Splits off the options that are not libpq's, as arguments such as `-c search_path=shop`."""
    address, query = re.findall(r"(?s)\A(\w+://(?:[^@/]*@)?[^?]*)\??(.*)", url)[0]
    kept, settings = [], []
    for option in filter(None, query.split("&")):
        name, equals, value = option.partition("=")
        if not (equals and re.fullmatch(r"[\w.]+", name := unquote(name))):
            raise ValueError("has an option that is not of the form name=value")
        if option == "ssl=true":  # libpq knows this one spelling.
            kept.append(option)
        elif (name := _ALIASES.get(name, name)) in _LIBPQ_OPTIONS:
            kept.append(f"{name}={value}")
        elif name not in _FOR_OTHER_CLIENTS:
            settings.append("-c " + re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={unquote(value)}"))
    return f"{address}?{'&'.join(kept)}", settings


class _Cursor(psycopg.AsyncCursor[Any]):
    @property
    def description(self) -> Any:
        """Gives only each column's name and type. psycopg's own costs a tenth of a statement."""
        result = self.pgresult
        if result is None or result.status != pq.ExecStatus.TUPLES_OK:
            return None
        return [((result.fname(n) or b"").decode(), result.ftype(n)) for n in range(result.nfields)]


class Connection(psycopg.AsyncConnection[Any]):
    """A connection that stops waiting for a server that does not answer.

    PostgreSQL's own `statement_timeout` would not help when the server is frozen or cut off.
    """

    timeout: float | None = None
    """The seconds that one statement may take."""
    _answered_at = 0.0

    def may_be_lost(self) -> bool:
        """Says whether this idle connection needs a ping before it is used again.

        A server that ends a session says so, but a network that drops an idle one does not.
        """
        if self.closed or time.monotonic() - self._answered_at > _TRUSTED_SECONDS:
            return True
        poller = select.poll()
        poller.register(self.pgconn.socket, select.POLLIN)
        return bool(poller.poll(0))

    async def wait(self, gen: PQGen[T], interval: float = 1.0, timeout: float | None = None) -> T:
        try:
            result = await waiting.wait_async(gen, self.pgconn.socket, interval, self.timeout)
        except psycopg.errors._WaitTimeout:
            await self._abandon()
            raise psycopg.OperationalError(f"no reply in {self.timeout} s") from None
        except asyncio.CancelledError:
            await self._abandon()
            raise
        self._answered_at = time.monotonic()
        return result

    async def _abandon(self) -> None:
        """Asks the server to stop the statement, and closes without waiting for it to."""
        try:
            with suppress(psycopg.Error):
                await self.cancel_safe(timeout=_CANCEL_SECONDS)
        finally:
            await self.close()


async def connect(url: str, connect_timeout: int, statement_timeout: float | None) -> Connection:
    """Opens a connection. The URL's own `connect_timeout` comes before the one given here."""
    _find_system_certificates()
    defaults = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", connect_timeout)}
    parameters: dict[str, Any] = defaults | read_url(url) | {"client_encoding": "UTF8"}
    connection = await Connection.connect(
        prepare_threshold=None, cursor_factory=_Cursor, **parameters
    )
    connection.timeout = statement_timeout
    try:
        await _configure(connection)
    except BaseException:
        await connection.close()
        raise
    return connection


async def _configure(connection: Connection) -> None:
    # Ids are strings in Python, and going by way of `uuid.UUID` is the largest cost of a page.
    connection.adapters.register_loader("uuid", TextLoader)
    # psycopg reads times in no other style. Poolers carry this setting from one server to the next.
    if not (connection.info.parameter_status("DateStyle") or "ISO").startswith("ISO"):
        await connection.execute("SET DateStyle = ISO")
    # A pooler announces a process id of its own. Behind one, a prepared statement would stay on a
    # server connection that goes to someone else.
    cursor = await connection.execute("SELECT pg_backend_pid()")
    if await cursor.fetchone() == (connection.info.backend_pid,):
        connection.prepare_threshold = 1
    await connection.commit()


def _find_system_certificates() -> None:
    """Makes `sslrootcert=system` work. The OpenSSL in psycopg's wheel looks in its own folder."""
    paths = ssl.get_default_verify_paths()
    for variable, path in (("SSL_CERT_FILE", paths.cafile), ("SSL_CERT_DIR", paths.capath)):
        if path:
            os.environ.setdefault(variable, path)
