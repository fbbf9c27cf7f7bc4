"""Serves the routes for usage."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tidegate._core.api_keys import Env
from tidegate._core.usage import UsageEvent
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.features.usage.ingest import Batch, Ingest
from tidegate._server.features.usage.service import Usage, UsageQuery
from tidegate._server.features.usage.shapes import (
    GroupBy,
    IngestBatch,
    Ingested,
    StepMinutes,
    UsagePage,
)
from tidegate._server.time_sharing import one_by_one
from tidegate._server.web.downloads import ALSO_CSV, Format, csv_download
from tidegate._server.web.fields import RangeBound, Uuid
from tidegate._server.web.lists import Paged, list_response
from tidegate._server.web.routing import Authenticated, api_router


def ingest_routes(ingest: Ingest) -> APIRouter:
    router = api_router("Usage", "runtime")

    @router.post("/ingest", status_code=202)
    async def ingest_usage(caller: Authenticated, batch: IngestBatch) -> Ingested:
        """Add calls that were decided elsewhere. They are committed when this answers."""
        events = []
        async for each in one_by_one(batch.events):
            each.units = each.count if each.units is None else each.units
            events.append(UsageEvent(**vars(each)))
        ingest.refuse_future(events)
        is_new = await ingest.store(
            Batch(caller.workspace_id, batch.project_id, batch.env, batch.batch_id, events)
        )
        return Ingested(batch_id=batch.batch_id, duplicate=not is_new)

    return router


def usage_routes(usage: Usage) -> APIRouter:
    router = api_router("Usage")

    @router.get("/usage", response_model=UsagePage, responses=ALSO_CSV)
    async def read_usage(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid,
        env: Env = "live",
        tenant_id: TenantFilter = None,
        key_id: Uuid | None = None,
        start: Annotated[RangeBound | None, Query(alias="from")] = None,
        end: Annotated[RangeBound | None, Query(alias="to")] = None,
        step: StepMinutes | None = None,
        group_by: GroupBy | None = None,
        form: Format = "json",
    ) -> Response:
        """Report usage, by default for the last 24 hours and by the hour.

        `step` may be such as `minute`, `day`, `5m` or `6h`.

        With `group_by` and no `step`, each group has one row for the whole range.
        """
        query = UsageQuery(project_id, env, tenant_id, key_id, start, end, step, group_by)
        if form == "csv":
            return csv_download("usage", await usage.as_csv(caller.workspace_id, query))
        return list_response(await usage.page(caller.workspace_id, query, paging))

    return router
