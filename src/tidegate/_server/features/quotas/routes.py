from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Response

from tidegate._core.api_keys import Env
from tidegate._server.features.quotas.components import QuotaComponents
from tidegate._server.features.quotas.shapes import Grant, NewGrant, Statement, Status
from tidegate._server.features.quotas.statements import StatementQuery
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.web.downloads import ALSO_CSV, Format, csv_download
from tidegate._server.web.fields import RangeBound, Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, also_for, api_router


def csv_response(pieces: AsyncIterator[bytes]) -> Response:
    return csv_download("statements", pieces)


def quota_routes(quotas: QuotaComponents) -> APIRouter:
    router = api_router("Quotas and credits")
    repeated = {"model": Grant, "description": "It was granted before, and adds nothing"}

    @router.post("/tenants/{tenant_id}/credits", status_code=201, responses={200: repeated})
    async def grant_credits(
        caller: Authenticated, tenant_id: Uuid, new: NewGrant, response: Response
    ) -> Grant:
        """Add credits, which are spent after the quota. A negative amount corrects a grant."""
        grant, is_new = await quotas.credits.grant(caller, tenant_id, new)
        response.status_code = 201 if is_new else 200
        return grant

    @router.get("/tenants/{tenant_id}/credits", response_model=ListOf[Grant])
    async def list_credits(
        caller: Authenticated, tenant_id: Uuid, paging: Paged, env: Env | None = None
    ) -> Response:
        """The grants and corrections, oldest first. The balance is in the tenant's status."""
        return list_response(await quotas.credits.page(caller.workspace_id, tenant_id, paging, env))

    @router.get("/tenants/{tenant_id}/status")
    @also_for("runtime")
    async def read_status(caller: Authenticated, tenant_id: Uuid, env: Env = "live") -> Status:
        """How the tenant's limits and quotas stand now. It spends nothing."""
        return await quotas.statuses.of_tenant(caller.workspace_id, tenant_id, env)

    @router.get("/statements", response_model=ListOf[Statement], responses=ALSO_CSV)
    async def list_statements(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid,
        env: Env = "live",
        tenant_id: TenantFilter = None,
        start: Annotated[RangeBound | None, Query(alias="from")] = None,
        end: Annotated[RangeBound | None, Query(alias="to")] = None,
        form: Format = "json",
    ) -> Response:
        """A row for each quota's period that starts in the range. CSV is not paged."""
        query = StatementQuery(project_id, env, tenant_id, start, end)
        if form == "csv":
            return csv_response(await quotas.statements.as_csv(caller.workspace_id, query))
        return list_response(await quotas.statements.page(caller.workspace_id, query, paging))

    return router
