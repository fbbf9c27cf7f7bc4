"""Brings accounts in the counter store up to the books, after a posting has shown them behind."""

from collections.abc import Sequence

from msgspec.structs import replace

from tidegate._core.operations import Operation, Result
from tidegate._core.quotas import Billing
from tidegate._counters.store import Runner
from tidegate._server.db.database import Database
from tidegate._server.features.quotas.bought import read_current
from tidegate._server.features.quotas.figures import (
    NO_SPENDING,
    UNSPENT,
    Figures,
    Move,
    credits_change,
    included_in,
)
from tidegate._server.features.quotas.live import (
    repair_for,
    run_all,
    running_account,
    sync_operation,
)
from tidegate._server.features.quotas.postings import Line
from tidegate._server.features.quotas.unposted import AccountName, Unposted
from tidegate._server.time_sharing import in_steps, one_by_one

_ACCOUNTS_PER_STEP = 100


async def repair(
    store: Runner, database: Database, lines: Sequence[Line], unposted: dict[AccountName, Unposted]
) -> bool:
    """Takes lines that were just committed. `unposted` gains those that need another round.

    Returns whether an account needed its first repair, as each does after the store was lost.
    """

    def in_next_round(line: Line) -> Unposted:
        unused = Unposted(quota=line.seen.quota, billing=line.seen.billing)
        return unposted.setdefault(line.name, unused)

    doubtful, behind = [line for line in lines if not _is_in_step(line)], []
    async for line in one_by_one(doubtful, _ACCOUNTS_PER_STEP):
        if not line.reading.metered:
            in_next_round(line)
        elif line.running is not None and _repair_for(line, line.reading, None):
            in_next_round(line)
            behind.append(line)
    has_restored = False
    async for step in in_steps(behind, _ACCOUNTS_PER_STEP):
        seen = [_in_running_period(line, in_next_round(line)) for line in step]
        # The first reading is older than the books, so it may only seem to be behind them.
        readings = await run_all(store, [line.reading.operation for line in step])
        repairs = [
            (line, reading, operation)
            for line, seen_since, reading in zip(step, seen, readings, strict=True)
            if reading.metered and (operation := _repair_for(line, reading, seen_since))
        ]
        has_restored |= any(not running_account(reading).repair_id for _, reading, _ in repairs)
        results = await run_all(store, await _with_current_quotas(database, repairs))
        for (line, _, _), result in zip(repairs, results, strict=True):
            for _, use in result.quota_uses if result.metered else ():
                if (use.credits or use.overage) and result.account is not None:
                    in_next_round(line).add_move(Move(use, result.account))
    return has_restored


def _is_in_step(line: Line) -> bool:
    """Quickly recognises the usual line, whose account held just what the books now have."""
    running, balance = line.running, line.balance
    return (
        running is not None
        and line.reading.account is not None
        and line.reading.account.generation == running.generation
        and running.known == running.observed
        and (balance is None or balance.sources.known() == (balance.observed or NO_SPENDING))
    )


def _in_running_period(line: Line, seen: Unposted) -> Figures | None:
    """Returns what was seen since the posting began. A reading from now on should hold that too."""
    assert line.running is not None
    running = line.running.period_start, line.running.generation
    return next(
        (e.figures() for e in seen.periods() if (e.period_start, e.generation) == running), None
    )


def _repair_for(line: Line, reading: Result, seen_since: Figures | None) -> Operation | None:
    account, running = running_account(reading), line.running
    assert running is not None
    if (account.period_start, account.generation) != (running.period_start, running.generation):
        return None
    use, spent = running.sources, line.balance.sources if line.balance else UNSPENT
    if seen_since is not None:
        use = use.updated(seen_since, None)
        spent = spent.updated(credits_change(running.known, use.known()), None)
    return repair_for(reading, account, use, spent)


async def _with_current_quotas(
    database: Database, repairs: Sequence[tuple[Line, Result, Operation]]
) -> list[Operation]:
    """Keeps a repair from charging for use that a later upgrade or grant has covered."""
    moving = {line.payer for line, reading, each in repairs if _moves_use(reading, each)}
    if not moving:
        return [operation for _, _, operation in repairs]
    async with database.read() as connection:
        current = await read_current(connection, moving)
    operations = []
    for line, _, operation in repairs:
        if (found := current.get((line.payer, line.seen.quota.id))) is not None:
            (quota, billing), old = found, operation.billing
            # After a downgrade, the use may be from before it.
            quota = replace(quota, limit=max(quota.limit, line.seen.quota.limit))
            same_period = Billing(
                old.anchor_ms, old.anchored_at_ms, old.generation, billing.granted
            )
            read = sync_operation(operation.namespace, line.payer.tenant_id, quota, same_period)
            operation = replace(read, repair=operation.repair)
        operations.append(operation)
    return operations


def _moves_use(reading: Result, operation: Operation) -> bool:
    """Says whether the repair would take the account past its quota or its credits."""
    account, quota = running_account(reading), operation.limits.counted[0].quota
    assert quota is not None and operation.repair is not None
    *missed_use, missed_spent, _ = operation.repair.missed
    return account.included + included_in(
        tuple(missed_use)
    ) > quota.limit or account.spent + missed_spent > operation.billing.granted_for(quota)
