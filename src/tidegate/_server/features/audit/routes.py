"""Serves the routes for the audit log."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from tidegate._server.features.audit.service import Audit
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, api_router


class AuditEntry(BaseModel):
    workspace_id: str
    sequence: int
    at: datetime
    actor: str = Field(description="A secret key's id, or `cli`.")
    action: str
    project_id: str | None
    target_id: str
    details: dict[str, Any]
    hash: str


class AuditResult(BaseModel):
    ok: bool
    entries: int
    head: str | None = Field(description="The last entry's hash. Keep it elsewhere.")
    first_bad: int | None = Field(description="The sequence at which the chain breaks.")


def audit_routes(audit: Audit) -> APIRouter:
    router = api_router("Audit")

    @router.get("/audit", response_model=ListOf[AuditEntry])
    async def list_audit_entries(
        caller: Authenticated, paging: Paged, order: Literal["oldest", "newest"] = "oldest"
    ) -> Response:
        page = await audit.page(caller.workspace_id, paging, newest_first=order == "newest")
        return list_response(page)

    @router.get("/audit/verify")
    async def verify_audit(
        caller: Authenticated,
        head: Annotated[str | None, Query(pattern="^[0-9a-f]{64}$")] = None,
    ) -> AuditResult:
        """Recompute the chain. Pass an earlier `head` to also find a tail that was cut off."""
        return AuditResult(**await audit.verify(caller.workspace_id, head))

    return router
