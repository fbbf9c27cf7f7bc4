"""Creates, changes and deletes workflows."""

import uuid
from typing import Any

from sqlalchemy import func, select

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.credentials import key_digest, new_key
from tidegate._core.errors import TidegateError, invalid
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import owned_row
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.tenants.scopes import scope_of
from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.features.workflows.queues import Queues, lock_queue, queue_id_of
from tidegate._server.features.workflows.removal import remove_workflow
from tidegate._server.features.workflows.schedules import next_tick_ms
from tidegate._server.features.workflows.shapes import (
    NewWorkflow,
    Run,
    Workflow,
    WorkflowEdit,
    WorkflowWithSecret,
)
from tidegate._server.features.workflows.tables import run_queues, workflows
from tidegate._server.outbound.guard import redacted
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.signing import new_signing_secret, rotated_secret
from tidegate._server.web.fields import given

MAX_WORKFLOWS_PER_TENANT = 500

TOKEN_PREFIX = "tg_run_"
RUN_PATHS = {"sync": "/runflow/run/sync", "async": "/runflow/run"}

Row = dict[str, Any]


class Workflows:
    """Manages a workspace's workflows. Each write is an audited control change.

    A method's `base` is the start of each `run_url`, unless there is a `public_url`.
    """

    def __init__(
        self, changes: Changes, queues: Queues, sender: Sender, public_url: str | None
    ) -> None:
        self._changes = changes
        self._database = changes.database
        self._queues = queues
        self._sender = sender
        self._public_url = public_url

    async def create(self, actor: Actor, new: NewWorkflow, base: str = "") -> WorkflowWithSecret:
        await self._sender.check(new.url)
        token, queue_id = new_key(TOKEN_PREFIX), queue_id_of(new.tenant_id, new.env)
        async with self._changes.make(actor) as change:
            connection = change.connection
            tenant = await find_tenant(connection, actor.workspace_id, new.tenant_id)
            await _check_cap(change, tenant.id)
            owners = {"workspace_id": actor.workspace_id, "project_id": tenant.project_id}
            owners |= {"tenant_id": tenant.id, "env": new.env}
            await lock_ledger(connection, actor.workspace_id)
            queue = upsert(connection, run_queues).values(id=queue_id, **owners)
            await connection.execute(queue.on_conflict_do_nothing())
            row = dict(new) | owners | {"id": str(uuid.uuid4()), "queue_id": queue_id}
            row |= {"position": change.position, "created_at": change.now, "active": True}
            row |= {"secret": new_signing_secret(), "previous_expires_at": None}
            row |= {"token_digest": key_digest(token, TOKEN_PREFIX)} | _first_tick(change, row)
            await connection.execute(workflows.insert(), row)
            await change.record(
                "workflow.created", row["id"], tenant.project_id, redacted(dict(new))
            )
        return WorkflowWithSecret(secret=row["secret"], **dict(self._shown(row, base, token)))

    async def get(self, workspace_id: str, workflow_id: str, base: str = "") -> Workflow:
        async with self._database.read() as connection:
            row = await owned_row(connection, workflows, workspace_id, workflow_id, "workflow")
        return self._shown(row._asdict(), base)

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        project_id: str | None = None,
        tenant_id: str | None = None,
        env: str | None = None,
        base: str = "",
    ) -> Page:
        def show(row: Any) -> Workflow:
            return self._shown(row._asdict(), base)

        async with self._database.read() as connection:
            scope = await scope_of(connection, workspace_id, project_id, tenant_id, env)
            query = select(workflows).where(*scope.by_narrowest_owner(workflows))
            return await read_page(
                connection, query, [workflows.c.position], "workflows", paging, show
            )

    async def update(
        self, actor: Actor, workflow_id: str, edit: WorkflowEdit, base: str = ""
    ) -> Workflow:
        if edit.url is not None:
            await self._sender.check(edit.url)
        async with self._changes.make(actor) as change:
            row = await _lock(change, workflow_id)
            if after := {name: v for name, v in given(edit).items() if v != row[name]}:
                before = {name: row[name] for name in after}
                details = {"before": redacted(before), "after": redacted(after)}
                if after.keys() & {"schedule", "timezone", "active"}:
                    after |= _first_tick(change, row | after)
                row = await _store(change, row, after, "workflow.updated", details)
        return self._shown(row, base)

    async def record_retry(self, actor: Actor, run: Run) -> None:
        """Audits a retry that was accepted. Retrying is traffic, and makes no entry itself."""
        details = {"tenant_id": run.tenant_id, "env": run.env, "run_id": run.id}
        async with self._changes.make(actor) as change:
            await change.record("workflow.run_retried", run.workflow_id, run.project_id, details)

    async def rotate_token(self, actor: Actor, workflow_id: str, base: str = "") -> Workflow:
        """Gives a workflow a new `run_url`. The old one stops working at once."""
        token = new_key(TOKEN_PREFIX)
        async with self._changes.make(actor) as change:
            row = await _lock(change, workflow_id)
            after = {"token_digest": key_digest(token, TOKEN_PREFIX)}
            row = await _store(change, row, after, "workflow.token_rotated", {})
        return self._shown(row, base, token)

    async def rotate_secret(
        self, actor: Actor, workflow_id: str, base: str = ""
    ) -> WorkflowWithSecret:
        async with self._changes.make(actor) as change:
            row = await _lock(change, workflow_id)
            after = rotated_secret(row["secret"], change.now)
            row = await _store(change, row, after, "workflow.secret_rotated", {})
        return WorkflowWithSecret(secret=row["secret"], **dict(self._shown(row, base)))

    async def delete(self, actor: Actor, workflow_id: str) -> None:
        """Deletes a workflow with its runs, queued or not."""
        async with self._changes.make(actor) as change:
            row = await _lock(change, workflow_id)
            details = redacted({name: row[name] for name in ("tenant_id", "name", "url")})
            await change.record("workflow.deleted", workflow_id, row["project_id"], details)
            await remove_workflow(change.connection, self._queues, workflow_id, row["queue_id"])

    async def recheck_deferred(self, change: Change, entry: AuditEntry) -> None:
        """Makes deferred runs try their budget again.

        It is a hook on the changes to a tenant or a policy that may have freed a budget.
        """
        c = run_queues.c
        waiting = select(c.id).where(c.project_id == entry.project_id, c.waiting > 0)
        if entry.action != "policy.updated":
            waiting = waiting.where(c.tenant_id == entry.target_id)
        if ids := (await change.connection.scalars(waiting)).all():
            await lock_ledger(change.connection, change.workspace_id)
        for queue_id in ids:
            if queue := await lock_queue(change.connection, queue_id):
                queue.release_ms = self._queues.clock()
                await self._queues.store(change.connection, queue, has_work=True)

    def _shown(self, row: Row, base: str, token: str | None = None) -> Workflow:
        url = f"{(self._public_url or base).rstrip('/')}{RUN_PATHS[row['mode']]}/{row['id']}"
        return Workflow(
            run_url=f"{url}?token={token}" if token else url,
            next_run_at=row["next_tick_ms"] and moment(row["next_tick_ms"]),
            **row,
        )


async def _check_cap(change: Change, tenant_id: str) -> None:
    count = select(func.count()).where(workflows.c.tenant_id == tenant_id)
    if (await change.connection.execute(count)).scalar_one() >= MAX_WORKFLOWS_PER_TENANT:
        message = f"A tenant may have {MAX_WORKFLOWS_PER_TENANT:,} workflows. Delete one."
        raise TidegateError("CONFLICT", message, {"limit": MAX_WORKFLOWS_PER_TENANT})


async def _lock(change: Change, workflow_id: str) -> Row:
    await lock_ledger(change.connection, change.workspace_id)
    row = await owned_row(
        change.connection, workflows, change.workspace_id, workflow_id, "workflow"
    )
    await lock_queue(change.connection, row.queue_id)
    return row._asdict()


async def _store(change: Change, row: Row, after: Row, action: str, details: Row) -> Row:
    await change.connection.execute(workflows.update().filter_by(id=row["id"]), after)
    await change.record(action, row["id"], row["project_id"], details)
    return row | after


def _first_tick(change: Change, row: Row) -> Row:
    schedule, now = row["schedule"], milliseconds(change.now)
    tick = schedule and next_tick_ms(schedule, row["timezone"], now)
    if schedule and tick is None:
        raise invalid("schedule", f"names only times that the clocks skip in {row['timezone']}")
    return {"next_tick_ms": tick if row["active"] else None}
