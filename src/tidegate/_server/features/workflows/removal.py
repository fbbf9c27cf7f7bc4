"""Deletes workflows and old runs.

There may be millions of ended runs, so they are deleted afterwards, in short steps.
"""

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.removal import delete_in_steps
from tidegate._server.features.changes.service import Change
from tidegate._server.features.workflows.inputs import delete_unused_inputs
from tidegate._server.features.workflows.queues import (
    Queues,
    first_position_at,
    in_stage,
    lock_queue,
)
from tidegate._server.features.workflows.tables import (
    STAGES,
    deleted_workflows,
    run_queues,
    run_refusals,
    runs,
    workflows,
)
from tidegate._server.features.workspaces.tables import workspaces

RUN_RETENTION_DAYS = 7
RUN_PRUNE_SECONDS = 60

_RUNS_PER_STEP = 500
_DAY_MS = 86_400_000
_WAITING = select(func.count()).where(in_stage("waiting"))

_r = runs.c


async def remove_workflow(
    connection: AsyncConnection, queues: Queues, workflow_id: str, queue_id: str
) -> None:
    """Deletes a workflow and its unfinished runs. The caller must hold the ledger's lock."""
    queue = await lock_queue(connection, queue_id)
    assert queue is not None
    unfinished = _r.stage.in_(STAGES) & (_r.queue_id == queue_id)
    await connection.execute(runs.delete().where(unfinished, _r.workflow_id == workflow_id))
    await _delete_workflows(connection, workflows.c.id == workflow_id)
    queue.waiting = (await connection.execute(_WAITING, {"queue": queue_id})).scalar_one()
    await queues.store(connection, queue)


async def delete_owned_workflows(change: Change, entry: AuditEntry) -> None:
    """Deletes a tenant's or project's workflows, on `tenant.deleted` and `project.deleted`."""
    connection = change.connection
    owner = "tenant_id" if entry.action == "tenant.deleted" else "project_id"
    await lock_ledger(connection, change.workspace_id)
    # The queues go first: that waits for whoever is writing their runs.
    for table in (run_queues, run_refusals):
        theirs = (table.c.project_id == entry.project_id) & (table.c[owner] == entry.target_id)
        await connection.execute(table.delete().where(theirs))
    await _delete_workflows(connection, workflows.c[owner] == entry.target_id)


async def prune_runs(database: Database, clock: Clock) -> None:
    oldest_kept = clock() - RUN_RETENTION_DAYS * _DAY_MS
    is_old = (_r.position < first_position_at(oldest_kept)) & (_r.finished_ms < oldest_kept)
    is_stale = run_refusals.c.minute_ms < oldest_kept
    aged = select(workspaces.c.id).where(
        select(_r.id).where(_r.workspace_id == workspaces.c.id, is_old).exists()
        | select(1).where(run_refusals.c.workspace_id == workspaces.c.id, is_stale).exists()
    )
    async with database.read() as connection:
        deleted_ids = (await connection.scalars(select(deleted_workflows.c.id))).all()
        workspace_ids = (await connection.scalars(aged)).all()
    for workflow_id in deleted_ids:
        await delete_in_steps(database, runs, _r.workflow_id == workflow_id, _RUNS_PER_STEP)
        async with database.write() as connection:
            left = select(_r.id).where(_r.workflow_id == workflow_id).exists()
            await connection.execute(
                deleted_workflows.delete().filter_by(id=workflow_id).where(~left)
            )
    for workspace_id in workspace_ids:
        theirs = _r.workspace_id == workspace_id
        await delete_in_steps(database, runs, theirs & is_old, _RUNS_PER_STEP)
        async with database.write() as connection:
            await lock_ledger(connection, workspace_id)
            await connection.execute(
                run_refusals.delete().filter_by(workspace_id=workspace_id).where(is_stale)
            )
    await delete_unused_inputs(database)


async def _delete_workflows(connection: AsyncConnection, which: ColumnElement[bool]) -> None:
    ids = select(workflows.c.id).where(which)
    await connection.execute(deleted_workflows.insert().from_select(["id"], ids))
    await connection.execute(workflows.delete().where(which))
