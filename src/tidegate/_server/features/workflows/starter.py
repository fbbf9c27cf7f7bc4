"""Starts runs, with no audit entry and no workspace lock. Each is committed before it is told."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.features.workflows.admission import Admission
from tidegate._server.features.workflows.refusals import Refusals, refusal_of
from tidegate._server.features.workflows.starts import Input, Start
from tidegate._server.features.workflows.tables import runs, workflows


class Admitted(NamedTuple):
    run_id: str
    headers: dict[str, str]
    """The budget's, and `X-Run-Id`."""


class Starter:
    def __init__(self, database: Database, admission: Admission, refusals: Refusals) -> None:
        self._database = database
        self._admission = admission
        self._refusals = refusals
        # Two transactions, because only a denial needs the ledger, whose lock comes first.
        self._admitting = GroupCommit[Start, Start](database, admission.admit)
        self._refusing = GroupCommit[Start, Start](database, refusals.record)

    async def run_manually(
        self, workspace_id: str, workflow_id: str, input: Input | None = None
    ) -> Admitted:
        """Raises RATE_LIMITED, with `details.runId`, for a run over the async budget."""
        async with self._database.read() as connection:
            row = await owned_row(connection, workflows, workspace_id, workflow_id, "workflow")
        return await self.start(
            Start(
                workflow_id=row.id, queue_id=row.queue_id, source="manual", input=input or Input()
            )
        )

    async def retry(self, workspace_id: str, run_id: str) -> Admitted:
        """Queue a failed run again, under its own id. It spends the async budget anew."""
        query = select(*runs.c["workflow_id", "queue_id", "source"])
        async with self._database.read() as connection:
            found = await connection.execute(query.filter_by(id=run_id, workspace_id=workspace_id))
        if (row := found.first()) is None:
            raise not_found("run")
        return await self.start(Start(run_id=run_id, is_retry=True, **row._asdict()))

    async def start(self, start: Start) -> Admitted:
        start.input.check()
        await self._admitting.submit(start.queue_id, start)
        if start.error:
            raise start.error
        assert start.verdict is not None
        if start.stage is None:
            raise refusal_of(await self._refusing.submit(start.queue_id, start))
        if not start.verdict:
            with suppress(TidegateError):  # The deferred run is committed, whatever comes of this.
                await self._refusing.submit(start.queue_id, start)
        headers = start.verdict.headers | {"X-Run-Id": start.run_id}
        headers.pop("Retry-After", None)
        return Admitted(start.run_id, headers)

    async def start_inside(self, connection: AsyncConnection, starts: Sequence[Start]) -> None:
        """In the caller's transaction, which holds the ledger's lock."""
        by_queue: defaultdict[str, list[Start]] = defaultdict(list)
        for start in starts:
            by_queue[start.queue_id].append(start)
        for queue_id, group in by_queue.items():
            await self._admission.admit(connection, queue_id, group)
            if denied := [start for start in group if not (start.error or start.verdict)]:
                await self._refusals.record(connection, queue_id, denied)

    async def aclose(self) -> None:
        await self._admitting.aclose()
        await self._refusing.aclose()
