"""Finds one of a workspace's rows. Another workspace's row is treated as missing."""

from functools import cache
from typing import Any

from sqlalchemy import Row, Select, Table, bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError


async def owned_row(
    connection: AsyncConnection, table: Table, workspace_id: str, row_id: str, noun: str
) -> Row[*tuple[Any, ...]]:
    ids = {"id": row_id, "workspace_id": workspace_id}
    row = (await connection.execute(_by_id(table), ids)).first()
    if row is None:
        raise not_found(noun)
    return row


@cache
def _by_id(table: Table) -> Select[*tuple[Any, ...]]:
    return select(table).filter_by(id=bindparam("id"), workspace_id=bindparam("workspace_id"))


def not_found(noun: str) -> TidegateError:
    return TidegateError("NOT_FOUND", f"There is no such {noun} in this workspace.")
