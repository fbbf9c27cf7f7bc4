"""Changes a tenant's plan, overrides and boost, and resets its usage, after saying the effects."""

from collections.abc import Iterator
from datetime import timedelta
from operator import attrgetter
from typing import Annotated

from fastapi import Response
from pydantic import TypeAdapter

from tidegate._core.bounds import Range
from tidegate._core.policy.layers import CAP_NAMES, WORKFLOW_MODES
from tidegate._server.console import states
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.effects import allowance_effects, quota_effects
from tidegate._server.console.meters import TenantCounters
from tidegate._server.console.pages.tenant import (
    CurrentTenant,
    actor_on_tenant,
    counters_of,
    save,
    tenant_page,
)
from tidegate._server.console.readings import Readings, read_quotas, read_tenant
from tidegate._server.console.rendering import time_text
from tidegate._server.console.routing import project_router
from tidegate._server.features.keys.resets import TenantReset
from tidegate._server.features.tenants.shapes import Boost, Tenant, TenantEdit
from tidegate._server.web.fields import given, validate, within
from tidegate._server.web.routing import also_for

_HOURS = TypeAdapter[int](Annotated[int, *within(Range(1, 24 * 366))])
_METERS_NAMED = 4

router = project_router("/tenants/{tenant_id}")


@router.post("/plan")
async def change_plan(ctx: Context, tenant: CurrentTenant) -> Response:
    async with ctx.attempt("plan"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_plan)
        edit = ctx.form.body(TenantEdit, "plan")
        effects = await _effects(ctx, tenant, edit)
        if effects and tenant.limits:
            effects.append("The tenant's own limits stay, and replace those of the plan.")
        is_same = (edit.plan or "default") == (tenant.plan or "default")
        ctx.form.confirm([] if is_same else effects or ["No limit that applies to it changes."])
        return await save(ctx, actor, tenant, edit)
    return await tenant_page(ctx, tenant)


@router.post("/overrides")
async def change_overrides(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("overrides"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_overrides)
        edit = form.body(
            TenantEdit,
            limits=form.text_or_json("limits"),
            caps={name: form.number(f"caps.{name}") for name in CAP_NAMES},
            workflows={mode: form.text_or_json(f"workflows.{mode}") for mode in WORKFLOW_MODES},
        )
        form.confirm(await _effects(ctx, tenant, edit))
        return await save(ctx, actor, tenant, edit)
    return await tenant_page(ctx, tenant)


@router.post("/boost")
@also_for("support")
async def boost_tenant(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("boost"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_boost)
        hours = validate(_HOURS, form.number("hours"), "hours")
        until = ctx.now + timedelta(hours=hours)
        edit = TenantEdit(boost=form.body(Boost, factor=form.number("factor"), until=until))
        effects = await _effects(ctx, tenant, edit)
        effects.append(
            f"It applies in both envs, and ends by itself at about {time_text(until)}. "
            "Quotas and workflow budgets stay as they are."
        )
        form.confirm(effects)
        return await save(ctx, actor, tenant, edit)
    return await tenant_page(ctx, tenant)


@router.post("/end-boost")
@also_for("support")
async def end_boost(ctx: Context, tenant: CurrentTenant) -> Response:
    async with ctx.attempt("end-boost"):
        actor = await actor_on_tenant(ctx, tenant, states.tenant_boost)
        return await save(ctx, actor, tenant, TenantEdit(boost=None))
    return await tenant_page(ctx, tenant)


@router.post("/reset")
@also_for("support")
async def reset_usage(ctx: Context, tenant: CurrentTenant) -> Response:
    form = ctx.form
    async with ctx.attempt("reset"):
        asked = form.body(TenantReset, "key_id", env=ctx.env, quotas=form.text("quotas") == "yes")
        readings = await read_tenant(ctx, await counters_of(ctx, tenant))
        form.confirm(list(_reset_effects(asked, readings)))
        await ctx.services.resets.reset(ctx.actor(), tenant.id, asked)
        return ctx.back("usage-reset", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)


async def _effects(ctx: RequestContext, tenant: Tenant, edit: TenantEdit) -> list[str]:
    """Returns what the edit would do, or raises the error that its limits or plan would."""
    before = await counters_of(ctx, tenant)
    after = TenantCounters(before.policy, tenant.model_copy(update=given(edit)))
    readings = await read_tenant(ctx, after)
    meters = readings.every if readings else []
    return [
        *allowance_effects(before.allowance, after.allowance, meters),
        *quota_effects(await read_quotas(ctx, before), after.allowance),
    ]


def _reset_effects(asked: TenantReset, readings: Readings | None) -> Iterator[str]:
    meters = [meter for meter in (readings.every if readings else ()) if meter.used]
    if asked.key_id:
        yield f"Only that key's own {asked.env} limits start again, and not those that keys share."
    else:
        yield f"All {asked.env} limits and workflow budgets of the tenant and its keys start again."
    limits = [
        meter
        for meter in meters
        if asked.key_id in (None, meter.counter.subject)
        if not meter.quota and meter.counter.limit.algorithm != "concurrent"
    ]
    for meter in sorted(limits, key=attrgetter("share"), reverse=True)[:_METERS_NAMED]:
        yield f"{meter.counter.label} goes from {meter.used:,} to 0 of {meter.rate}."
    for meter in meters:
        if meter.quota and asked.quotas:
            yield f"The quota {meter.rate} gets back the {meter.used:,} that were used of it."
    kept = "Spent credits stay spent, and statements" if asked.quotas else "Quotas and statements"
    yield f"{kept} keep what was used. Open slots stay taken. This can't be undone."
