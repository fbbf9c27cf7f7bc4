"""Starts and retries runs.

It writes no audit entry and takes no workspace lock. A run is committed before its caller is
answered.
"""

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
from tidegate._server.features.workflows.refusals import RefusalRecorder, refusal_of
from tidegate._server.features.workflows.run_request import Input, RunRequest
from tidegate._server.features.workflows.tables import runs, workflows


class Admitted(NamedTuple):
    run_id: str
    headers: dict[str, str]
    """The budget's, and `X-Run-Id`."""


class RunStarter:
    """Starts and retries runs. Concurrent requests for one queue share a transaction."""

    def __init__(self, database: Database, admission: Admission, refusals: RefusalRecorder) -> None:
        self._database = database
        self._admission = admission
        self._refusals = refusals
        # Two transactions, because only a denial needs the ledger, whose lock comes first.
        self._admitting = GroupCommit[RunRequest, RunRequest](database, admission.admit)
        self._refusing = GroupCommit[RunRequest, RunRequest](database, refusals.record)

    async def run_manually(
        self, workspace_id: str, workflow_id: str, input: Input | None = None
    ) -> Admitted:
        """Starts a manual run. Over the async budget, raises RATE_LIMITED with `details.runId`."""
        async with self._database.read() as connection:
            row = await owned_row(connection, workflows, workspace_id, workflow_id, "workflow")
        return await self.start(
            RunRequest(
                workflow_id=row.id, queue_id=row.queue_id, source="manual", input=input or Input()
            )
        )

    async def retry(self, workspace_id: str, run_id: str) -> Admitted:
        """Queues a failed run again, under its own id. It spends the async budget again."""
        query = select(*runs.c["workflow_id", "queue_id", "source"])
        async with self._database.read() as connection:
            found = await connection.execute(query.filter_by(id=run_id, workspace_id=workspace_id))
        if (row := found.first()) is None:
            raise not_found("run")
        return await self.start(RunRequest(run_id=run_id, is_retry=True, **row._asdict()))

    async def start(self, request: RunRequest) -> Admitted:
        """Admits and commits one run, or raises the reason that it was refused."""
        request.input.check()
        await self._admitting.submit(request.queue_id, request)
        if request.error:
            raise request.error
        if request.stage is None:
            raise refusal_of(await self._refusing.submit(request.queue_id, request))
        assert request.verdict is not None
        if not request.verdict:
            with suppress(TidegateError):  # The deferred run is committed, whatever comes of this.
                await self._refusing.submit(request.queue_id, request)
        headers = request.verdict.headers | {"X-Run-Id": request.run_id}
        headers.pop("Retry-After", None)
        return Admitted(request.run_id, headers)

    async def start_in_transaction(
        self, connection: AsyncConnection, requests: Sequence[RunRequest]
    ) -> None:
        """Starts runs in the caller's transaction, which must hold the ledger's lock."""
        by_queue: defaultdict[str, list[RunRequest]] = defaultdict(list)
        for request in requests:
            by_queue[request.queue_id].append(request)
        for queue_id, group in by_queue.items():
            await self._admission.admit(connection, queue_id, group)
            if denied := [request for request in group if not (request.error or request.verdict)]:
                await self._refusals.record(connection, queue_id, denied)

    async def aclose(self) -> None:
        await self._admitting.aclose()
        await self._refusing.aclose()
