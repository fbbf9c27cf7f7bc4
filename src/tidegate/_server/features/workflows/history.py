"""Reads runs, and the counts of refused ones."""

import base64
import codecs
from datetime import datetime
from typing import Any

from sqlalchemy import LargeBinary, func, select

from tidegate._core.usage import MINUTE_MS
from tidegate._server.db.database import Database
from tidegate._server.db.engines import read_in_index_order
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.tenants.scopes import scope_of
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.webhooks.attempts import read_attempts
from tidegate._server.features.workflows.inputs import INPUT, IS_DROPPED
from tidegate._server.features.workflows.queues import first_position_at
from tidegate._server.features.workflows.shapes import RefusalCount, Run, Source, Status
from tidegate._server.features.workflows.tables import (
    HAS_REASON,
    IN_TEST,
    NOT_BY_URL,
    NOT_SUCCEEDED,
    deleted_workflows,
    run_refusals,
    runs,
    workflows,
)

LISTED_INPUT_BYTES = 1024

_r = runs.c
_SHOWN = select(
    *(column for column in runs.c if column.name not in ("input", "input_bytes")),
    func.coalesce(_r.input_bytes, func.length(_r.input)).label("input_bytes"),
    IS_DROPPED.label("input_dropped"),
    # Unlike a join, these are look-ups whatever the statistics say.
    select(workflows.c.name).where(workflows.c.id == _r.workflow_id).label("workflow_name"),
    select(tenants.c.name).where(tenants.c.id == _r.tenant_id).label("tenant_name"),
).where(_r.workflow_id.not_in(select(deleted_workflows.c.id)))
_LISTED = _SHOWN.add_columns(
    func.substr(INPUT, 1, LISTED_INPUT_BYTES, type_=LargeBinary).label("input")
)


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, workspace_id: str, run_id: str) -> Run:
        query = _SHOWN.add_columns(INPUT.label("input"))
        query = query.where(_r.id == run_id, _r.workspace_id == workspace_id)
        async with self._database.read() as connection:
            row = (await connection.execute(query)).first()
        if row is None:
            raise not_found("run")
        return _shown(row)

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        project_id: str | None = None,
        tenant_id: str | None = None,
        workflow_id: str | None = None,
        env: str | None = None,
        status: Status | None = None,
        source: Source | None = None,
        reason: str | None = None,
        since: datetime | None = None,
        newest_first: bool = True,
    ) -> Page:
        since_ms, refused = milliseconds(since) if since else 0, run_refusals.c
        filters = {"workflow_id": workflow_id, "status": status, "source": source}
        query = _LISTED.where(*(_r[name] == value for name, value in filters.items() if value))
        if reason:
            query = query.where(HAS_REASON, _r.reason == reason)
        if since:
            query = query.where(_r.position >= first_position_at(since_ms))
        if is_rare := status not in (None, "succeeded"):
            query = query.where(NOT_SUCCEEDED)
        if env == "test":
            query = query.where(IN_TEST)
        if source not in (None, "webhook"):
            query = query.where(NOT_BY_URL)
        order = _r["position", "id"].values()
        async with self._database.read() as connection:
            scope = await scope_of(connection, workspace_id, project_id, tenant_id, env)
            if workflow_id:
                row = await owned_row(connection, workflows, workspace_id, workflow_id, "workflow")
                scope = scope.within(row.project_id, row.tenant_id)
            await read_in_index_order(connection)
            if workflow_id and not is_rare:
                query = query.where(*scope.by(runs, workflow_id=workflow_id))
            else:
                query = query.where(*scope.by_narrowest_owner(runs))
            page = await read_page(
                connection, query, order, "runs", paging, _shown, newest_first=newest_first
            )
            unrecorded = select(func.sum(refused.unrecorded + refused.cut)).where(
                *scope.by_narrowest_owner(run_refusals), refused.minute_ms > since_ms - MINUTE_MS
            )
            page.body["meta"]["unrecordedRefusals"] = int(await connection.scalar(unrecorded) or 0)
        return page

    async def refusals(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        project_id: str | None = None,
        tenant_id: str | None = None,
        env: str | None = None,
    ) -> Page:
        """Returns a page of the counts of refused runs, newest first."""
        order = run_refusals.c["minute_ms", "queue_id"].values()
        async with self._database.read() as connection:
            scope = await scope_of(connection, workspace_id, project_id, tenant_id, env)
            query = select(run_refusals).where(*scope.by_narrowest_owner(run_refusals))
            return await read_page(
                connection, query, order, "run-refusals", paging, _counted, newest_first=True
            )


def _counted(row: Any) -> RefusalCount:
    return RefusalCount(at=moment(row.minute_ms), **row._mapping)


def _shown(row: Any) -> Run:
    fields = row._asdict()
    attempts, body = read_attempts(fields["attempts"]), fields["input"] or b""
    is_cut = len(body) < fields["input_bytes"]
    try:
        # Where the start of a text ends inside a character, that character is left out.
        text, encoding = codecs.getincrementaldecoder("utf-8")().decode(body, not is_cut), "utf-8"
    except UnicodeDecodeError:
        text, encoding = base64.b64encode(body).decode(), "base64"
    last = attempts[-1] if attempts and attempts[-1].status else None
    for name in ("created", "started", "finished"):
        fields[f"{name}_at"] = fields[f"{name}_ms"] and moment(fields[f"{name}_ms"])
    fields.update(
        deferred=fields["stage"] == "waiting",
        next_attempt_at=moment(fields["place"]) if fields["stage"] == "retrying" else None,
        input=text,
        input_encoding=encoding,
        input_truncated=is_cut,
        output=last.response if last else None,
        output_truncated=bool(last and last.truncated),
        attempts=attempts,
    )
    return Run.model_validate(fields)
