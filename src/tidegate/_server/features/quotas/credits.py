"""Grants credits. Their sum reaches every node and SDK on the feed, with the tenant."""

from typing import Any

from msgspec.structs import replace
from sqlalchemy import select

from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.quotas import REQUESTS
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.quotas.shapes import Grant, NewGrant
from tidegate._server.features.quotas.tables import credit_grants
from tidegate._server.features.tenants.billing import read_billing, write_billing
from tidegate._server.features.tenants.service import find_tenant


class Credits:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def grant(self, actor: Actor, tenant_id: str, new: NewGrant) -> tuple[Grant, bool]:
        """Returns the grant, and whether it is new."""
        async with self._changes.make(actor) as change:
            connection = change.connection
            tenant = await find_tenant(connection, actor.workspace_id, tenant_id)
            same_id = select(credit_grants).filter_by(tenant_id=tenant_id, id=new.id)
            if (earlier := (await connection.execute(same_id)).first()) is not None:
                return _repeated(_shown(earlier), new), False
            if problem := (await read_policy(connection, tenant.project_id))._unit_problem(
                [new.unit]
            ):
                raise invalid("unit", problem)
            by_env = await read_billing(connection, tenant_id)
            billing, unit = by_env[new.env], new.unit or REQUESTS
            before = billing.granted.get(unit, 0)
            if before + new.amount < 0:
                raise invalid("amount", f"takes back more than the {before:,} that were granted")
            if before + new.amount > MAX_TOTAL:
                raise invalid("amount", f"would take the sum of all grants past {MAX_TOTAL:,}")
            by_env[new.env] = replace(
                billing, granted=billing.granted | {unit: before + new.amount}
            )
            await write_billing(connection, tenant_id, by_env)
            grant = Grant(**dict(new), tenant_id=tenant_id, created_at=change.now)
            await connection.execute(
                credit_grants.insert(), dict(grant) | {"position": change.position}
            )
            await change.record("credits.granted", tenant_id, tenant.project_id, dict(new))
            await change.publish(tenant.project_id, "tenant", tenant_id)
        return grant, True

    async def page(
        self,
        workspace_id: str,
        tenant_id: str,
        paging: Paging,
        env: str | None = None,
        *,
        newest_first: bool = False,
    ) -> Page:
        query = select(credit_grants).filter_by(
            tenant_id=tenant_id, **({"env": env} if env else {})
        )
        order = [credit_grants.c.position]
        async with self._changes.database.read() as connection:
            await find_tenant(connection, workspace_id, tenant_id)
            return await read_page(
                connection, query, order, "credits", paging, _shown, newest_first=newest_first
            )


def _repeated(earlier: Grant, new: NewGrant) -> Grant:
    if differing := [name for name, value in new if value != getattr(earlier, name)]:
        message = f"A grant with this id was made before, with another {' and '.join(differing)}."
        raise TidegateError("CONFLICT", message, {"fields": differing})
    return earlier


def _shown(row: Any) -> Grant:
    return Grant(**row._mapping)
