"""Makes portal links, and turns each into one session. Tokens are stored only as their hashes."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import Column, bindparam, select

from tidegate._core.api_keys import Env
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.projects import Project
from tidegate._server.features.workspaces.tables import projects, secret_keys
from tidegate._server.portal.bounds import ENDED_LINK_KEPT_SECONDS, LINK_SECONDS, SESSION_SECONDS
from tidegate._server.portal.shapes import NewPortalLink, PortalLink, Section
from tidegate._server.portal.tables import portal_links

LINK_PATH = "/portal/link"

_TOKEN_BYTES = 32
_is_token = re.compile(f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}").fullmatch
_REMOVED_FOR_EACH_LINK = 20

_c = portal_links.c
_GRANTS = (
    select(
        *_c["tenant_id", "env", "can", "permissions", "return_url", "expires_at", "session_digest"],
        *tenants.c["workspace_id", "project_id", "disabled"],
        tenants.c.name.label("tenant_name"),
        projects.c.name.label("project_name"),
        projects.c.created_at.label("project_created_at"),
        secret_keys.c.revoked_at,
    )
    .join_from(portal_links, tenants)
    .join(projects, projects.c.id == tenants.c.project_id)
    .join(secret_keys, secret_keys.c.id == _c.secret_key_id)
)


@dataclass(frozen=True, kw_only=True)
class Grant:
    """Describes what a link, or the session that it opened, may reach.

    It is the actor of the session's changes, which are therefore audited as the tenant's.
    """

    token: str = field(repr=False)
    workspace_id: str
    project: Project
    tenant_id: str
    tenant_name: str
    disabled: bool
    env: Env
    can: list[Section]
    permissions: list[str] | None
    return_url: str | None
    expires_at: datetime
    is_valid: bool
    """Whether the token that it was found by still works."""

    @property
    def key_id(self) -> str:
        return f"tenant:{self.tenant_id}"

    @property
    def csrf_token(self) -> str:
        return hmac.new(self.token.encode(), b"csrf", "sha256").hexdigest()


class Links:
    """Nothing here is cached, so a sign-out or a revocation holds on every node at once."""

    def __init__(self, changes: Changes, public_url: str | None) -> None:
        self._changes = changes
        self._database = changes.database
        self._public_url = public_url

    async def create(
        self, actor: Actor, tenant_id: str, new: NewPortalLink, base: str
    ) -> tuple[PortalLink, str]:
        """Returns a new link and its token.

        Its URL starts with `base`, unless the server has a public address.
        """
        token = secrets.token_hex(_TOKEN_BYTES)
        async with self._changes.make(actor) as change:
            connection, expires_at = change.connection, change.now + timedelta(seconds=LINK_SECONDS)
            tenant = await find_tenant(connection, actor.workspace_id, tenant_id)
            # An ended link is kept for a while, so that its page can still lead back to the vendor.
            is_old = _c.expires_at < change.now - timedelta(seconds=ENDED_LINK_KEPT_SECONDS)
            old = select(_c.digest).where(is_old).limit(_REMOVED_FOR_EACH_LINK)
            await connection.execute(
                portal_links.delete().where(_c.digest.in_(old.with_for_update(skip_locked=True)))
            )
            row = dict(new) | {"digest": _digest(token), "expires_at": expires_at}
            row |= {"secret_key_id": actor.key_id, "tenant_id": tenant.id}
            await connection.execute(portal_links.insert(), row)
            # The return URL may hold a token of the vendor's.
            details = new.model_dump(exclude={"return_url"})
            await change.record("portal_link.created", tenant.id, tenant.project_id, details)
        url = f"{(self._public_url or base).rstrip('/')}{LINK_PATH}?token={token}"
        return PortalLink(url=url, expires_at=expires_at), token

    async def find_link(self, token: str) -> Grant | None:
        return await self._find(_c.digest, token)

    async def find_session(self, token: str) -> Grant | None:
        return await self._find(_c.session_digest, token)

    async def spend(self, link: Grant) -> str | None:
        """Opens a link's session and returns its token, or None if another request came first."""
        token, now = secrets.token_hex(_TOKEN_BYTES), moment(self._changes.clock())
        unspent = portal_links.update().filter_by(digest=_digest(link.token), session_digest=None)
        opening = unspent.where(_c.expires_at > now).values(
            session_digest=_digest(token), expires_at=now + timedelta(seconds=SESSION_SECONDS)
        )
        async with self._database.write() as connection:
            return token if (await connection.execute(opening)).rowcount else None

    async def close(self, session: Grant) -> None:
        # Well in the past, so that it has also ended on a node whose clock is behind.
        ended_at = moment(self._changes.clock()) - timedelta(seconds=SESSION_SECONDS)
        closing = portal_links.update().filter_by(session_digest=_digest(session.token))
        async with self._database.write() as connection:
            await connection.execute(closing.values(expires_at=ended_at))

    async def _find(self, column: Column[bytes], token: str) -> Grant | None:
        if not _is_token(token):
            return None
        async with self._database.read() as connection:
            query = _GRANTS.where(column == bindparam("wanted"))
            row = (await connection.execute(query, {"wanted": _digest(token)})).first()
        if row is None:
            return None
        fields = row._asdict()
        is_spent = fields.pop("session_digest") is not None
        is_valid = (
            fields.pop("revoked_at") is None
            and row.expires_at > moment(self._changes.clock())
            and not (is_spent and column is _c.digest)
        )
        project = Project(**{name: fields.pop(f"project_{name}") for name in Project.model_fields})
        return Grant(token=token, project=project, is_valid=is_valid, **fields)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
