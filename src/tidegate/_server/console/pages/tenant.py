"""Serves one tenant's page, and changes its details and clients."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._server.console import states
from tidegate._server.console.charts import usage_chart
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.forms import State
from tidegate._server.console.meters import TenantCounters, limit_rate
from tidegate._server.console.names import links_to
from tidegate._server.console.readings import read_tenant
from tidegate._server.console.refusals import keys_under_shadows
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.keys.rules import count_active
from tidegate._server.features.keys.shapes import IssuedKey
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.shapes import Tenant, TenantEdit
from tidegate._server.web.fields import Name, Uuid, validate

_CLIENT = TypeAdapter(Name)

router = project_router("/tenants/{tenant_id}")


async def read_current(ctx: Context, tenant_id: Uuid) -> Tenant:
    tenant = await ctx.services.tenants.get(ctx.workspace_id, tenant_id)
    ctx.require_own("tenant", tenant.project_id)
    return tenant


CurrentTenant = Annotated[Tenant, Depends(read_current)]


def actor_on_tenant(
    ctx: RequestContext, tenant: Tenant, state_of: Callable[[Tenant], State]
) -> Awaitable[Actor]:
    return ctx.actor_on(partial(read_current, ctx, tenant.id), state_of)


async def counters_of(ctx: RequestContext, tenant: Tenant) -> TenantCounters:
    return TenantCounters(await ctx.services.policies.get(ctx.workspace_id, ctx.project.id), tenant)


@router.get("")
async def view_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    return await tenant_page(ctx, tenant)


async def tenant_page(
    ctx: RequestContext, tenant: Tenant, issued: IssuedKey | None = None
) -> Response:
    services, workspace_id, now = ctx.services, ctx.workspace_id, ctx.services.clock()
    counters = await counters_of(ctx, tenant)
    keys = await services.keys.page(
        workspace_id, ctx.paging("keys_after"), tenant_id=tenant.id, env=ctx.env
    )
    clients = await services.clients.page(workspace_id, tenant.id, ctx.paging("clients_after"))
    chart = await usage_chart(ctx, tenant.id)  # It stores this node's latest usage, so it is first.
    async with services.database.read() as connection:
        active_keys = await count_active(connection, tenant.id, moment(now))
        shadowed = await keys_under_shadows(connection, ctx.project.id, ctx.env, tenant.id, now)
    readings = await read_tenant(ctx, counters)
    # Runs are not usage, and a refused sync run leaves no record but this count.
    refusals = await services.runs.refusals(
        workspace_id, Paging(1), tenant_id=tenant.id, env=ctx.env
    )
    recent = (each for each in refusals.body["data"] if each.at >= chart.bars[0].usage.at)
    refused = [each.id for each in shadowed]
    if readings and readings.cause and readings.cause.refusal:
        refused.append(readings.cause.refusal.key_id)
    return ctx.render(
        "tenant.html",
        f"/tenants/{tenant.id}",
        tenant=tenant,
        caps=counters.allowance.caps,
        quotas=list(map(limit_rate, counters.allowance.quotas)),
        readings=readings,
        shadowed=shadowed,
        links=await links_to(ctx, key=refused),
        chart=chart,
        refused_runs=next(recent, None),
        plans=plan_summaries(counters.policy),
        keys=keys.body,
        active_keys=active_keys,
        clients=clients.body,
        issued=issued,
    )


async def save(ctx: RequestContext, actor: Actor, tenant: Tenant, edit: TenantEdit) -> Response:
    await ctx.services.tenants.update(actor, tenant.id, edit)
    return ctx.back("saved", f"/tenants/{tenant.id}")


@router.post("/details")
async def change_details(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("details"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_details)
        edit = form.body(TenantEdit, "name", "external_id", metadata=form.text_or_json("metadata"))
        return await save(ctx, actor, tenant, edit)
    return await tenant_page(ctx, tenant)


@router.post("/disable")
@router.post("/enable")
async def disable_or_enable_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    action = ctx.request.url.path.rpartition("/")[2]
    async with ctx.attempt(action):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_switch)
        return await save(ctx, actor, tenant, TenantEdit(disabled=action == "disable"))
    return await tenant_page(ctx, tenant)


@router.post("/delete")
async def delete_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    async with ctx.attempt("delete"):
        actor = await actor_on_tenant(ctx, tenant, states.known_as)
        await ctx.services.tenants.delete(actor, tenant.id)
        return ctx.redirect("tenant-deleted", "/tenants")
    return await tenant_page(ctx, tenant)


@router.post("/clients")
async def add_client(ctx: Context, tenant: CurrentTenant) -> Response:
    async with ctx.attempt("new-client"):
        client = validate(_CLIENT, ctx.form.text("client_id"), "client_id")
        await ctx.services.clients.add(ctx.actor(), tenant.id, client)
        return ctx.back("client-added", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)


@router.post("/clients/remove")
async def remove_client(ctx: Context, tenant: CurrentTenant) -> Response:
    async with ctx.attempt("remove-client"):
        client = validate(_CLIENT, ctx.form.values.get("client_id"), "client_id")
        await ctx.services.clients.remove(ctx.actor(), tenant.id, client)
        return ctx.back("client-removed", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)
