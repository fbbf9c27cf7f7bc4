"""Reads how a tenant's limits and quotas stand now."""

import msgspec

from tidegate._core import accounts
from tidegate._core.operations import Operation, Result, compile_limits
from tidegate._core.policy import resolve
from tidegate._core.quotas import REQUESTS
from tidegate._core.subjects import project_namespace
from tidegate._core.verdict import verdict_of
from tidegate._counters.clock import Clock
from tidegate._counters.store import Runner
from tidegate._server.db.database import Database
from tidegate._server.db.schema import moment
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.quotas.bookkeeper import Bookkeeper
from tidegate._server.features.quotas.books import BalanceEntry, Payer, PeriodEntry, look_up
from tidegate._server.features.quotas.figures import UNSPENT
from tidegate._server.features.quotas.live import (
    repair_for,
    run_all,
    running_account,
    sync_operation,
)
from tidegate._server.features.quotas.shapes import QuotaStatus, Status
from tidegate._server.features.tenants.billing import read_billing
from tidegate._server.features.tenants.service import find_tenant, overrides_at


class Statuses:
    def __init__(self, database: Database, store: Runner, bookkeeper: Bookkeeper, clock: Clock):
        self._database, self._store, self._bookkeeper = database, store, bookkeeper
        self._clock = clock

    async def of_tenant(self, workspace_id: str, tenant_id: str, env: str) -> Status:
        """Reads the live counters. A quota that they have lost is shown as it will be restored."""
        now = self._clock()
        async with self._database.read() as connection:
            tenant = await find_tenant(connection, workspace_id, tenant_id)
            policy = await read_policy(connection, tenant.project_id)
            allowance = resolve(policy, tenant.plan, overrides_at(tenant, moment(now)))
            billing = (await read_billing(connection, tenant_id))[env]
            payer = Payer(workspace_id, tenant.project_id, env, tenant_id)
            periods = [
                PeriodEntry(payer, quota, *billing.period_at(quota.period, now), billing.generation)
                for quota in allowance.quotas
            ]
            balances = [BalanceEntry(payer, quota.unit or REQUESTS) for quota in allowance.quotas]
            await look_up(connection, periods, balances)
        limits = compile_limits(allowance.limits, False, True, None)
        namespace, amounts = project_namespace(*payer[:3]), dict.fromkeys(limits.units, 0)
        peek = Operation("peek", limits, namespace, tenant_id, None, 0, "open", amounts)
        reads = [sync_operation(namespace, tenant_id, quota, billing) for quota in allowance.quotas]
        peeked, *results = await run_all(self._store, [peek, *reads])
        return Status(
            limits=msgspec.to_builtins(verdict_of(peeked).limits),
            quotas=[self._quota(*each) for each in zip(results, periods, balances, strict=True)],
            metered=all(each.metered for each in (peeked, *results)),
        )

    def _quota(self, result: Result, use: PeriodEntry, spent: BalanceEntry) -> QuotaStatus:
        quota, billing, account = use.quota, result.operation.billing, running_account(result)
        is_same = (account.period_start, account.generation) == (use.period_start, use.generation)
        spending = spent.sources if quota.takes_credits else UNSPENT
        if is_same and (operation := repair_for(result, account, use.sources, spending)):
            assert operation.repair is not None
            (limit,) = operation.limits_with_billing()
            repaired = accounts.repaired(account, limit, operation.repair, result.now_ms)
            account = account if repaired is None else repaired[0]
            self._bookkeeper.watch(use.payer, quota, billing)
        remaining, balance = accounts.left(account, quota, billing)
        return QuotaStatus(
            id=quota.id,
            unit=quota.unit,
            period=quota.period,
            period_start=moment(account.period_start),
            period_end=moment(account.period_end),
            limit=quota.limit,
            used=account.used,
            remaining=remaining,
            credits=balance,
            overage=account.overage,
        )
