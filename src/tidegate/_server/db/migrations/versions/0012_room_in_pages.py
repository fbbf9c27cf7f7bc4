"""Leaves over half of each of the books' pages free, on PostgreSQL.

A posting rewrites the row of every active tenant, and so often all the rows of a page at once. With
room for their new versions in the same page, no index changes and the table does not swell.
"""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name != "postgresql":
        return
    # These locks stop no read or write. Autovacuum gives way only to one that has waited a second.
    usual_wait = connection.exec_driver_sql("SHOW lock_timeout").scalar()
    op.execute("SET LOCAL lock_timeout = '5s'")
    for table in ("quota_periods", "credit_balances"):
        op.execute(f"ALTER TABLE {table} SET (fillfactor = 45)")
    op.execute(f"SET LOCAL lock_timeout = '{usual_wait}'")
