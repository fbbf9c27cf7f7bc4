"""Reads and changes the outbox in the vendor's database. It changes no setting there."""

import asyncio
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Self

from sqlalchemy import URL, ColumnElement, CursorResult, Executable, Row, exc, func, select
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from tidegate._core.errors import TidegateError, invalid
from tidegate._outbox.rows import TABLE_NAME
from tidegate._outbox.table import OUTBOX
from tidegate._server.db.engines import create_engine, is_outage, is_refused_connection
from tidegate._server.db.urls import check_database_url, sqlite_path

URL_OPTION = "--database-url"

_NO_TABLE = "42P01"
# Waiting cures none of these: a bad value, or a missing column or grant.
_POSTGRES_CONFIG_ERRORS = ("22", "42")
_SQLITE_CONFIG_ERRORS = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_NOTADB)

_WAITING = OUTBOX.c.refused_at.is_(None)
_REFUSED = OUTBOX.c.refused_at.is_not(None)

Event = Row[*tuple[Any, ...]]


class OutboxStore:
    """Queries the outbox, in one short transaction a call. An outage is DATABASE_UNAVAILABLE."""

    def __init__(self, url: str) -> None:
        self._engine = _engine(url)
        self._loop = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._loop:
            self._loop.run(self._engine.dispose())

    def newest_id(self) -> int:
        newest: int | None = self._run(select(func.max(OUTBOX.c.id))).scalar()
        return newest or 0

    def waiting(self, limit: int, up_to_id: int | None) -> Sequence[Event]:
        """Returns the oldest waiting rows. It keeps no cursor, so a late commit is not missed."""
        query = select(*OUTBOX.c["id", "event_id", "tenant_id", "env", "type", "data"])
        if up_to_id is not None:
            query = query.where(OUTBOX.c.id <= up_to_id)
        return self._run(query.where(_WAITING).order_by(OUTBOX.c.id).limit(limit)).all()

    def remove(self, events: Sequence[Event]) -> None:
        self._run(OUTBOX.delete().where(_these(events)))

    def set_aside(self, event: Event, refusal: str) -> None:
        change = OUTBOX.update().values(refused_at=func.now(), refusal=refusal)
        self._run(change.where(_these([event])))

    def status(self) -> dict[str, Any]:
        oldest = func.min(OUTBOX.c.created_at).filter(_WAITING)
        query = select(func.count().filter(_WAITING), oldest, func.count().filter(_REFUSED))
        waiting, since, refused = self._run(query).one()
        return {"waiting": waiting, "waiting_since": since and _utc(since), "refused": refused}

    def refused(self) -> list[dict[str, Any]]:
        shown = OUTBOX.c["tenant_id", "env", "type", "refused_at", "refusal"]
        query = select(OUTBOX.c.event_id.label("id"), *shown).where(_REFUSED).order_by(OUTBOX.c.id)
        return [
            {**row, "refused_at": _utc(row["refused_at"])} for row in self._run(query).mappings()
        ]

    def retry(self, event_ids: Sequence[str] | None) -> int:
        """Makes these refused events, or all of them, wait again. Returns how many there were."""
        change = OUTBOX.update().values(refused_at=None, refusal=None)
        return self._run(change.where(self._refused_among(event_ids))).rowcount

    def discard(self, event_ids: Sequence[str] | None) -> int:
        return self._run(OUTBOX.delete().where(self._refused_among(event_ids))).rowcount

    def _refused_among(self, event_ids: Sequence[str] | None) -> ColumnElement[bool]:
        if event_ids is None:
            return _REFUSED
        chosen = _REFUSED & OUTBOX.c.event_id.in_(event_ids)
        found = self._run(select(OUTBOX.c.event_id).where(chosen)).scalars()
        if unknown := sorted(set(event_ids).difference(found)):
            message = f"No refused event has the id {', '.join(unknown)}. Nothing was changed."
            raise TidegateError("NOT_FOUND", message)
        return chosen

    def _run(self, statement: Executable) -> CursorResult[*tuple[Any, ...]]:
        async def commit() -> CursorResult[*tuple[Any, ...]]:
            async with self._engine.begin() as connection:
                return await connection.execute(statement)

        try:
            return self._loop.run(commit())
        except Exception as error:
            if (explained := _explain(error)) is None:
                raise
            raise explained from error


def _these(events: Sequence[Event]) -> ColumnElement[bool]:
    # After a restore or a failover, a new event may have been given the row id of a sent one.
    same_rows = OUTBOX.c.id.in_([event.id for event in events])
    return same_rows & OUTBOX.c.event_id.in_([event.event_id for event in events])


def _utc(time: datetime) -> str:
    # SQLite keeps no zone, and its clock is UTC.
    return f"{time.astimezone(UTC) if time.tzinfo else time:%Y-%m-%dT%H:%M:%SZ}"


def _engine(url: str) -> AsyncEngine:
    """Creates an engine. `url` may be the application's own, with the name of its driver."""
    try:
        url = check_database_url(url)
    except ValueError as problem:
        raise invalid(URL_OPTION, str(problem)) from None
    if sqlite_path(url) is None:
        return create_engine(url, writes=True)
    path = sqlite_path(url.partition("?")[0])
    if path is None or not path.is_file():
        raise invalid(URL_OPTION, f"there is no file {path and path.absolute()}")
    # With mode=rw, a file that is missing for a moment is never replaced by an empty one.
    options = {"uri": "true", "mode": "rw"}
    return create_async_engine(
        URL.create("sqlite+aiosqlite", database=path.absolute().as_uri(), query=options)
    )


def _explain(error: Exception) -> TidegateError | None:
    cause = error.orig if isinstance(error, exc.DBAPIError) else error
    state = getattr(cause, "sqlstate", None) or ""
    if state == _NO_TABLE or str(cause).startswith("no such table"):
        return invalid(URL_OPTION, f"that database has no table {TABLE_NAME}; run your migrations")
    if (
        state.startswith(_POSTGRES_CONFIG_ERRORS)
        or getattr(cause, "sqlite_errorcode", None) in _SQLITE_CONFIG_ERRORS
        or is_refused_connection(error)
    ):
        return invalid(URL_OPTION, str(cause))
    if state or isinstance(error, exc.DBAPIError) or is_outage(error):
        message = f"The outbox's database failed with {type(cause).__name__}: {cause}"
        return TidegateError("DATABASE_UNAVAILABLE", message)
    return None
