"""Confines a session to its own tenant and env.

Pages call no service themselves. Every list here is filtered by the session's tenant and env, and
every method that takes an id first checks whose it is.
"""

from datetime import timedelta
from typing import Any, TypeVar

from tidegate._core.errors import TidegateError, invalid
from tidegate._server.console.charts import Chart, usage_chart
from tidegate._server.console.deliveries import deliveries_of, skip
from tidegate._server.console.meters import TenantCounters
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.readings import read_tenant
from tidegate._server.db.pages import Paging
from tidegate._server.db.rows import not_found
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.keys import shapes as keys
from tidegate._server.features.keys.rules import count_active
from tidegate._server.features.keys.shapes import IssuedKey, Key, KeyEdit, NewKey, Rotation
from tidegate._server.features.tenants.service import allowance_of, find_tenant
from tidegate._server.features.webhooks.shapes import (
    NewWebhook,
    Redelivery,
    Webhook,
    WebhookEdit,
    WebhookWithSecret,
)
from tidegate._server.features.workflows import shapes as runs
from tidegate._server.features.workflows.shapes import Run
from tidegate._server.portal.bounds import MAX_REDELIVERED, METERED_ROUTE_LIMITS, METERED_SUBJECTS
from tidegate._server.portal.links import Grant
from tidegate._server.portal.standing import Standing, reasons, standing_of

_Owned = TypeVar("_Owned", Key, Webhook, Run)
_List = dict[str, Any]


class Scope:
    def __init__(self, ctx: PageContext, grant: Grant) -> None:
        self._ctx = ctx
        self._grant = grant
        self._services = ctx.services
        self._workspace_id = grant.workspace_id
        self._owner: dict[str, Any] = {"tenant_id": grant.tenant_id, "env": grant.env}

    def _own(self, record: _Owned) -> _Owned:
        if (record.tenant_id, record.env) != (self._grant.tenant_id, self._grant.env):
            raise not_found("record")
        return record

    # Usage.

    async def usage(self) -> tuple[Standing | None, Chart, list[tuple[str, int]]]:
        """Returns the meters, or None while metering is off, the chart, and its refusals."""
        ctx, services = self._ctx, self._services
        tenant = await services.tenants.get(self._workspace_id, self._grant.tenant_id)
        policy = await services.policies.get(self._workspace_id, tenant.project_id)
        counters = TenantCounters(policy, tenant)
        # The chart goes first, since it stores the latest calls, whose refusals the meters read.
        chart = await usage_chart(ctx, tenant.id, "24h", names_limits=False)
        readings = await read_tenant(ctx, counters, METERED_SUBJECTS, METERED_ROUTE_LIMITS)
        return (
            readings and standing_of(self._grant, counters, readings),
            chart._replace(denied_by=[]),
            reasons(counters, chart),
        )

    # Keys.

    async def keys(self, paging: Paging, status: keys.Status | None) -> _List:
        page = self._services.keys.page(self._workspace_id, paging, status=status, **self._owner)
        return (await page).body

    async def key(self, key_id: str) -> Key:
        return self._own(await self._services.keys.get(self._workspace_id, key_id))

    async def key_room(self) -> tuple[int, int]:
        """Returns how many active keys the tenant has in both envs, and how many it may have."""
        async with self._services.database.read() as connection:
            tenant = await find_tenant(connection, self._workspace_id, self._grant.tenant_id)
            active = await count_active(connection, tenant.id, moment(self._services.clock()))
            return active, (await allowance_of(connection, tenant)).caps["api_keys"]

    async def create_key(
        self, actor: Actor, name: str | None, days: int | None, permissions: list[str] | None
    ) -> IssuedKey:
        """Creates a key with these permissions, or with all of the link's if they are None."""
        most = self._grant.permissions
        if permissions is None:
            permissions = most
        elif not self._may_hold(permissions):
            raise invalid("permissions", f"may only name {', '.join(most or ()) or 'nothing'}")
        expires_at = moment(self._services.clock()) + timedelta(days) if days else None
        fields = {"name": name, "expires_at": expires_at, "permissions": permissions}
        new = self._ctx.form.body(NewKey, **fields, **self._owner)
        return await self._services.keys.create(actor, new)

    async def rename_key(self, actor: Actor, key_id: str, name: str | None) -> None:
        key = await self.key(key_id)
        await self._services.keys.update(actor, key.id, self._ctx.form.body(KeyEdit, name=name))

    def why_not_rotatable(self, key: Key) -> str | None:
        """A new secret must open nothing that a key made with this link would not."""
        if key.status != "active":
            return f"This key is {key.status}, so it can't be rotated. Create a new one."
        if key.kind == "partner" or key.limits is not None or not self._may_hold(key.permissions):
            return f"Only {self._grant.project.name} can rotate this key."
        return None

    async def rotatable_key(self, key_id: str) -> Key:
        key = await self.key(key_id)
        if reason := self.why_not_rotatable(key):
            raise TidegateError("FORBIDDEN" if key.status == "active" else "CONFLICT", reason)
        return key

    async def rotate_key(self, actor: Actor, key_id: str, rotation: Rotation) -> IssuedKey:
        key = await self.rotatable_key(key_id)
        return await self._services.keys.rotate(actor, key.id, rotation)

    async def revoke_key(self, actor: Actor, key_id: str) -> None:
        await self._services.keys.revoke(actor, (await self.key(key_id)).id)

    def _may_hold(self, permissions: list[str] | None) -> bool:
        most = self._grant.permissions
        return most is None or (permissions is not None and set(permissions) <= set(most))

    # Webhooks.

    async def webhooks(self, paging: Paging) -> _List:
        return (await self._services.webhooks.page(self._workspace_id, paging, **self._owner)).body

    async def webhook(self, webhook_id: str) -> Webhook:
        return self._own(await self._services.webhooks.get(self._workspace_id, webhook_id))

    async def create_webhook(
        self, actor: Actor, url: str | None, event_types: list[str] | None
    ) -> WebhookWithSecret:
        new = self._ctx.form.body(NewWebhook, url=url, event_types=event_types, **self._owner)
        return await self._services.webhooks.create(actor, new)

    async def edit_webhook(self, actor: Actor, webhook_id: str, edit: WebhookEdit) -> None:
        await self._services.webhooks.update(actor, (await self.webhook(webhook_id)).id, edit)

    async def rotate_webhook_secret(self, actor: Actor, webhook_id: str) -> WebhookWithSecret:
        webhook = await self.webhook(webhook_id)
        return await self._services.webhooks.rotate_secret(actor, webhook.id)

    async def delete_webhook(self, actor: Actor, webhook_id: str) -> None:
        await self._services.webhooks.delete(actor, (await self.webhook(webhook_id)).id)

    async def test_webhook(self, actor: Actor, webhook_id: str) -> None:
        await self._services.backlog.send_test(actor, (await self._active_webhook(webhook_id)).id)

    async def redeliver(self, actor: Actor, webhook_id: str, redelivery: Redelivery) -> None:
        webhook = await self._active_webhook(webhook_id)
        # The workspace's events wait while these are marked, so their number has a bound.
        earliest = webhook.last_sequence - MAX_REDELIVERED + 1
        if (redelivery.from_sequence or earliest) < earliest:
            rule = f"only the last {MAX_REDELIVERED:,} can be sent again, so start at {earliest}"
            raise invalid("from_sequence", rule)
        await self._services.backlog.redeliver(actor, webhook.id, redelivery)

    async def deliveries(self, webhook_id: str) -> dict[str, Any]:
        return await deliveries_of(self._ctx, await self.webhook(webhook_id))

    async def skip_delivery(self, webhook_id: str, sequence: int) -> str:
        """Skips a delivery, and returns the name of the notice that says what came of it."""
        return await skip(self._ctx, await self.webhook(webhook_id), sequence)

    async def _active_webhook(self, webhook_id: str) -> Webhook:
        if not (webhook := await self.webhook(webhook_id)).active:
            raise TidegateError("CONFLICT", "The webhook is paused. Resume it first.")
        return webhook

    # Runs.

    async def runs(
        self, paging: Paging, status: runs.Status | None, source: runs.Source | None
    ) -> _List:
        page = await self._services.runs.page(
            self._workspace_id, paging, status=status, source=source, **self._owner
        )
        return page.body

    async def run(self, run_id: str) -> Run:
        return self._own(await self._services.runs.get(self._workspace_id, run_id))

    async def retry_run(self, run_id: str) -> None:
        run = await self.run(run_id)
        await self._services.starter.retry(self._workspace_id, run.id)
        await self._services.workflows.record_retry(self._grant, run)
