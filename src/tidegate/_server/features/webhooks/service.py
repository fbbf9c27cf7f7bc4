"""Creates, changes and deletes webhooks."""

import uuid
from collections.abc import Mapping
from typing import Any

from sqlalchemy import func, select

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import resolve
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.scopes import scope_of
from tidegate._server.features.tenants.service import allowance_of, find_tenant
from tidegate._server.features.webhooks.shapes import (
    Circuit,
    NewWebhook,
    Webhook,
    WebhookEdit,
    WebhookWithSecret,
)
from tidegate._server.features.webhooks.tables import RETRYING, TOPIC, webhooks
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.outbound.guard import redacted
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.signing import new_signing_secret, rotated_secret
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.web.fields import given

Row = dict[str, Any]


class Webhooks:
    """Manages a workspace's webhooks. Each write is an audited control change."""

    def __init__(self, changes: Changes, sender: Sender, wakeups: Wakeups) -> None:
        self._changes = changes
        self._database = changes.database
        self._sender = sender
        self._wakeups = wakeups

    async def create(self, actor: Actor, new: NewWebhook) -> WebhookWithSecret:
        if not (new.tenant_id or new.project_id):
            raise invalid("tenant_id", "is required, or project_id for every tenant's events")
        await self._sender.check(new.url)
        async with self._changes.make(actor) as change:
            row = dict(new) | {"project_id": await _check_cap(change, new)}
            row |= {"id": str(uuid.uuid4()), "workspace_id": actor.workspace_id}
            row |= {"position": change.position, "created_at": change.now}
            await lock_ledger(change.connection, actor.workspace_id)
            insert = webhooks.insert().values(secret=new_signing_secret(), **row)
            row = (await change.connection.execute(insert.returning(webhooks))).one()._asdict()
            details = redacted(new.model_dump(exclude={"project_id"}))
            await change.record("webhook.created", row["id"], row["project_id"], details)
        return WebhookWithSecret(secret=row["secret"], **dict(_shown(row)))

    async def get(self, workspace_id: str, webhook_id: str) -> Webhook:
        async with self._database.read() as connection:
            row = await owned_row(connection, webhooks, workspace_id, webhook_id, "webhook")
        return _shown(row._asdict())

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        tenant_id: str | None = None,
        project_id: str | None = None,
        env: str | None = None,
        circuit: Circuit | None = None,
        only_retrying: bool = False,
    ) -> Page:
        query = select(webhooks)
        if only_retrying:
            query = query.where(RETRYING, webhooks.c.active)
        if circuit:
            opened = webhooks.c.circuit_opened_at
            query = query.where(opened.is_not(None) if circuit == "open" else opened.is_(None))
        order = [webhooks.c.position]
        async with self._database.read() as connection:
            scope = await scope_of(connection, workspace_id, project_id, tenant_id, env)
            if scope.tenant_id:
                # By these two alone, so that SQLite walks no wider index for the sake of its order.
                owners = {"project_id": scope.project_id, "tenant_id": scope.tenant_id}
                query = query.where(*scope._replace(env=None).by(webhooks, **owners))
                query = query.where(webhooks.c.env + "" == env) if env else query
            elif project_id and env:
                # With the workspace too, PostgreSQL may walk all of its webhooks to find none.
                query = query.where(*scope.by_narrowest_owner(webhooks))
            else:
                query = query.where(*scope.by_every_owner(webhooks))
            return await read_page(
                connection, query, order, "webhooks", paging, lambda row: _shown(row._asdict())
            )

    async def update(self, actor: Actor, webhook_id: str, edit: WebhookEdit) -> Webhook:
        if edit.url is not None:
            await self._sender.check(edit.url)
        async with self._changes.make(actor) as change:
            row = await lock_webhook(change, webhook_id)
            if after := {name: v for name, v in given(edit).items() if v != row[name]}:
                before = {name: row[name] for name in after}
                details = {"before": redacted(before), "after": redacted(after)}
                if "url" in after or after.get("active"):
                    after |= reset_retries(change, row, self._wakeups)
                if "url" in after:
                    after["turn"] = row["turn"] + 1
                row = await update_webhook(change, row, after)
                await change.record("webhook.updated", webhook_id, row["project_id"], details)
        return _shown(row)

    async def rotate_secret(self, actor: Actor, webhook_id: str) -> WebhookWithSecret:
        async with self._changes.make(actor) as change:
            row = await lock_webhook(change, webhook_id)
            after = rotated_secret(row["secret"], change.now)
            row = await update_webhook(change, row, after)
            await change.record("webhook.secret_rotated", webhook_id, row["project_id"], {})
        return WebhookWithSecret(secret=row["secret"], **dict(_shown(row)))

    async def delete(self, actor: Actor, webhook_id: str) -> None:
        """Deletes a webhook.

        Retention then removes its deliveries, pending or not. The events stay.
        """
        async with self._changes.make(actor) as change:
            row = await lock_webhook(change, webhook_id)
            details = redacted({name: row[name] for name in ("tenant_id", "url", "pending")})
            await change.record("webhook.deleted", webhook_id, row["project_id"], details)
            await change.connection.execute(webhooks.delete().filter_by(id=webhook_id))


async def delete_owned_webhooks(change: Change, entry: AuditEntry) -> None:
    """Deletes a tenant's or project's webhooks, on `tenant.deleted` and `project.deleted`."""
    owned = webhooks.c.project_id == entry.project_id
    if entry.action == "tenant.deleted":
        owned &= webhooks.c.tenant_id == entry.target_id
    await lock_ledger(change.connection, change.workspace_id)
    await change.connection.execute(webhooks.delete().where(owned))


async def _check_cap(change: Change, new: NewWebhook) -> str:
    """Checks that the owner may have another webhook, and returns the project's id.

    The count is exact, because the change holds its workspace's lock until the commit.
    """
    connection = change.connection
    if new.tenant_id:
        tenant = await find_tenant(connection, change.workspace_id, new.tenant_id)
        if new.project_id not in (None, tenant.project_id):
            raise invalid("project_id", "is not the tenant's project; give only one of the two")
        project_id, allowance = tenant.project_id, await allowance_of(connection, tenant)
    else:
        project_id = (await find_project(connection, change.workspace_id, new.project_id or "")).id
        allowance = resolve(await read_policy(connection, project_id))
    cap = allowance.caps["webhooks"]
    count = select(func.count()).where(
        webhooks.c.project_id == project_id, webhooks.c.tenant_id == new.tenant_id
    )
    if (await connection.execute(count)).scalar_one() >= cap:
        owner = "tenant" if new.tenant_id else "project itself"
        message = f"The {owner} may have {cap:,} webhooks. Delete one, or raise caps.webhooks."
        raise TidegateError("WEBHOOK_LIMIT_REACHED", message, {"limit": cap})
    return project_id


def _shown(row: Mapping[str, Any]) -> Webhook:
    is_waiting = row["failures"] and row["active"] and row["due_ms"] and not row["lease"]
    return Webhook(
        circuit="open" if row["circuit_opened_at"] else "closed",
        next_attempt_at=moment(row["due_ms"]) if is_waiting else None,
        **row,
    )


async def lock_webhook(change: Change, webhook_id: str) -> Row:
    """Locks the ledger and then the webhook, and returns its row. Raises NOT_FOUND."""
    await lock_ledger(change.connection, change.workspace_id)
    query = select(webhooks).filter_by(id=webhook_id, workspace_id=change.workspace_id)
    row = (await change.connection.execute(query.with_for_update())).first()
    if row is None:
        raise not_found("webhook")
    return row._asdict()


async def update_webhook(change: Change, row: Row, values: Row) -> Row:
    await change.connection.execute(webhooks.update().filter_by(id=row["id"]), values)
    return row | values


def reset_retries(change: Change, row: Row, wakeups: Wakeups) -> Row:
    """Returns the column values that end any wait and begin the retry schedule again.

    It also wakes the delivery worker after the commit.
    """
    wakeups.wake_after_commit(change.connection, TOPIC)
    # Whoever holds the lease reads the row again after its attempt.
    return {"failures": 0} | ({} if row["lease"] else {"due_ms": milliseconds(change.now)})
