"""Finding one of a workspace's rows. Another workspace's is the same as none."""

from typing import Any

from sqlalchemy import Row, Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError


async def owned_row(
    connection: AsyncConnection, table: Table, workspace_id: str, row_id: str, noun: str
) -> Row[*tuple[Any, ...]]:
    query = select(table).where(table.c.id == row_id, table.c.workspace_id == workspace_id)
    row = (await connection.execute(query)).first()
    if row is None:
        raise not_found(noun)
    return row


def not_found(noun: str) -> TidegateError:
    return TidegateError("NOT_FOUND", f"There is no such {noun} in this workspace.")
