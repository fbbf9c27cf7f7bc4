"""Events that commit with your own SQLAlchemy transaction. `tidegate outbox relay` sends them."""

from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from sqlalchemy import Connection, func
from sqlalchemy.orm import Session, scoped_session

from tidegate._core.errors import TidegateError, invalid
from tidegate._outbox.rows import new_row
from tidegate._outbox.table import OUTBOX, outbox_table

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

__all__ = ["emit", "emit_async", "outbox_table"]

_INSERT = OUTBOX.insert().values(created_at=func.now()).inline()


def emit(
    connection: "Connection | Session | scoped_session[Any]",
    *,
    tenant_id: str | UUID,
    type: str,
    data: object,
    env: Literal["live", "test"] = "live",
    id: str | UUID | None = None,
) -> str:
    """Writes an event in `connection`'s transaction, and returns its id. It never commits.

    `type` names the event, such as `invoice.paid`, and `data` is anything that JSON can hold.
    `tidegate outbox relay` sends the event to the server once the transaction has committed.
    """
    if not isinstance(connection, Connection | Session | scoped_session):
        raise _unfit(connection, "Connection or Session", "emit_async takes the async ones")
    row = new_row(tenant_id=tenant_id, type=type, data=data, env=env, id=id)
    connection.execute(_INSERT, row)
    return row["event_id"]


async def emit_async(
    connection: "AsyncConnection | AsyncSession | async_scoped_session[Any]",
    *,
    tenant_id: str | UUID,
    type: str,
    data: object,
    env: Literal["live", "test"] = "live",
    id: str | UUID | None = None,
) -> str:
    """Does as `emit` does, for a connection or a session of SQLAlchemy's asyncio extension."""
    # The extension needs greenlet, which an application that only calls `emit` may not have.
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

    if not isinstance(connection, AsyncConnection | AsyncSession | async_scoped_session):
        raise _unfit(connection, "AsyncConnection or AsyncSession", "emit takes the sync ones")
    row = new_row(tenant_id=tenant_id, type=type, data=data, env=env, id=id)
    await connection.execute(_INSERT, row)
    return row["event_id"]


def _unfit(connection: object, wanted: str, hint: str) -> TidegateError:
    given = type(connection).__name__
    return invalid("connection", f"must be your transaction's {wanted}, not {given} ({hint})")
