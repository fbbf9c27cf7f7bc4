"""Leaves over half of each of the books' pages free, on PostgreSQL.

A posting rewrites the row of every active tenant, and so often all the rows of a page at once. With
room for their new versions in the same page, no index changes and the table does not swell.
"""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        for table in ("quota_periods", "credit_balances"):
            op.execute(f"ALTER TABLE {table} SET (fillfactor = 45)")
