from fastapi import Response

from tidegate._server.console.charts import usage_chart
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visiting
from tidegate._server.db.pages import Paging

_FEW = Paging(4)

router = project_router()


@router.get("")
async def overview_page(visit: Visiting) -> Response:
    services, project_id = visit.services, visit.project.id
    policy = await services.policies.get(visit.workspace_id, project_id)
    chart = await usage_chart(visit)
    nearest = await services.nearest.read(project_id, visit.env, visit.space, policy)
    has_tenants = isinstance(nearest, list) and bool(nearest)
    if not has_tenants:
        first = await services.tenants.page(visit.workspace_id, Paging(1), project_id=project_id)
        has_tenants = bool(first.body["data"])
    circuits = await services.webhooks.page(
        visit.workspace_id, _FEW, project_id=project_id, env=visit.env, circuit="open"
    )
    failed = await services.runs.page(
        visit.workspace_id, _FEW, project_id=project_id, env=visit.env, status="failed"
    )
    return visit.show(
        "overview.html",
        "",
        chart=chart,
        nearest=nearest,
        has_tenants=has_tenants,
        circuits=circuits.body,
        failed=failed.body,
        tenants=await visit.tenants_of(circuits.body["data"]),
    )
