"""Reads from usage whose calls were refused lately, or would have been by a shadow limit."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, cast, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.subjects import is_uuid
from tidegate._core.usage import MINUTE_MS
from tidegate._server.console.bounds import LISTED_REFUSED_TENANTS
from tidegate._server.db.schema import Id
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.tables import EVERYONE, usage_rollups, usage_totals
from tidegate._server.time_sharing import one_by_one

_RECENT_MINUTES = 60
_KINDS_OF_CALL = 100
_KEYS_NAMED = 10

_r, _t = usage_rollups.c, usage_totals.c
_IS_SHADOW = _t.kind == "shadow_denied_by"


class Refusal(NamedTuple):
    """The calls of one key, to one route, that one limit refused in one minute."""

    minute: int
    key_id: str
    route: str
    limit_id: str
    cost: int

    def is_recent(self, now_ms: int) -> bool:
        """Whether it is from this minute or the last, so that such calls may still be coming."""
        return self.minute >= now_ms // MINUTE_MS - 1


class Refused(NamedTuple):
    """How many of a tenant's or a key's calls were refused, and by which limits."""

    id: str
    calls: int
    limit_ids: list[str]


async def has_usage(connection: AsyncConnection, project_id: str) -> bool:
    return bool(await connection.scalar(select(_r.span).filter_by(project_id=project_id).limit(1)))


async def latest_refusals(
    connection: AsyncConnection, project_id: str, env: str, tenant_id: str, now_ms: int
) -> list[Refusal]:
    """Returns a tenant's refusals of the last hour, the latest and most frequent first.

    It leaves out those of a key and route whose calls have passed in a later minute.
    """
    of_hour = (
        select()
        .where(_r.project_id == project_id, _r.env == env, _r.span == 1, _r.tenant_id == tenant_id)
        .where(_r.minute > now_ms // MINUTE_MS - _RECENT_MINUTES)
    )
    shown = _r["minute", "key_id", "route", "denied_by", "denied", "denied_units"]
    denied = of_hour.add_columns(*shown).where(_r.denied > 0)
    denied = denied.order_by(_r.minute.desc(), _r.denied.desc()).limit(_KINDS_OF_CALL)
    if not (rows := (await connection.execute(denied)).all()):
        return []
    allowed = (
        of_hour.add_columns(_r.key_id, _r.route, func.max(_r.minute))
        .where(_r.allowed > 0, _r.key_id.in_({row.key_id for row in rows}))
        .group_by(_r.key_id, _r.route)
    )
    passed = {
        (key, route): at async for key, route, at in one_by_one(await connection.execute(allowed))
    }
    return [
        Refusal(minute, key_id, route, limit_id, max(round(units / calls), 1))
        for minute, key_id, route, limit_id, calls, units in rows
        if passed.get((key_id, route), minute) <= minute
    ]


def named_callers(refusals: Iterable[Refusal]) -> set[str]:
    """Returns the refused callers that have no key here, since their application names them."""
    return {each.key_id for each in refusals if each.key_id and not is_uuid(each.key_id)}


async def refused_tenants(
    connection: AsyncConnection, project_id: str, env: str, now_ms: int, *, by_shadows: bool
) -> list[Refused]:
    """Returns the tenants refused in this clock hour or the last, the most often first."""
    table, name, calls = usage_rollups, _r.denied_by, _r.denied
    if by_shadows:
        table, name, calls = usage_totals, _t.name, _t.total
    c = table.c
    sums = (
        select(c.tenant_id, name.label("limit_id"), func.sum(calls).label("calls"))
        # As an expression, the project can't draw the planner from the index by time.
        .where(*_in_two_hours(table, now_ms), c.project_id + "" == project_id, c.env == env)
        .where(c.tenant_id.not_in(["", EVERYONE]), _IS_SHADOW if by_shadows else _r.denied > 0)
        .group_by(c.tenant_id + "", c.tenant_id, name)
        .subquery()
    )
    # SQLite stores a UUID without hyphens, and PostgreSQL reads one either way.
    exists = tenants.c.id == cast(func.replace(sums.c.tenant_id, "-", ""), Id)
    query = select(sums).join(tenants, exists).order_by(sums.c.calls.desc(), sums.c.tenant_id)
    return await _by_subject(await connection.execute(query.limit(LISTED_REFUSED_TENANTS)))


async def keys_under_shadows(
    connection: AsyncConnection, project_id: str, env: str, tenant_id: str, now_ms: int
) -> list[Refused]:
    """Returns the tenant's keys that shadow limits would have refused most, in the same hours."""
    query = (
        select(_t.key_id, _t.name, calls := func.sum(_t.total))
        .filter_by(project_id=project_id, env=env, tenant_id=tenant_id)
        .where(*_in_two_hours(usage_totals, now_ms), _IS_SHADOW)
        .group_by(_t.key_id, _t.name)
    )
    return await _by_subject(
        await connection.execute(query.order_by(calls.desc()).limit(_KEYS_NAMED))
    )


def _in_two_hours(table: Table, now_ms: int) -> list[ColumnElement[bool]]:
    this_hour = now_ms // MINUTE_MS // 60 * 60
    return [table.c.span == 60, table.c.minute.between(this_hour - 60, this_hour)]


async def _by_subject(rows: Iterable[Any]) -> list[Refused]:
    calls: defaultdict[str, dict[str, int]] = defaultdict(dict)
    async for id, limit_id, count in one_by_one(rows):
        calls[id][limit_id] = int(count)
    found = [Refused(id, sum(by.values()), [*filter(None, by)]) for id, by in calls.items()]
    return sorted(found, key=lambda each: -each.calls)
