"""Makes many rows more quickly than the API can."""

import uuid

from sqlalchemy import select


async def multiply(database, table, row_id, count):
    """Copies a row, under new ids, until there are `count` of it."""
    async with database.write() as connection:
        row = (await connection.execute(select(table).filter_by(id=row_id))).one()._asdict()
        copies = [row | {"id": str(uuid.uuid4())} for _ in range(count - 1)]
        await connection.execute(table.insert(), copies)
