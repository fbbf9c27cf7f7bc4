"""The portal's links, which become its sessions."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, index, optional, required

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "portal_links",
        *required(digest=sa.LargeBinary, secret_key_id=sa.Uuid, tenant_id=sa.Uuid),
        *required(env=sa.Text, can=sa.JSON, expires_at=MOMENT),
        *optional(session_digest=sa.LargeBinary, permissions=sa.JSON, return_url=sa.Text),
        sa.PrimaryKeyConstraint("digest", name="pk_portal_links"),
        sa.UniqueConstraint("session_digest", name="uq_portal_links_session_digest"),
        *(
            sa.ForeignKeyConstraint(
                [column], [f"{table}.id"], f"fk_portal_links_{column}", ondelete="CASCADE"
            )
            for column, table in (("secret_key_id", "secret_keys"), ("tenant_id", "tenants"))
        ),
    )
    index("portal_links", "tenant_id")
    index("portal_links", "expires_at")
