"""Names what a replay could not find out, and what looks like a mistake in its options."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from tidegate._cli.replay.formats import Entry
from tidegate._cli.replay.logs import MAX_LATE_MS, Logs
from tidegate._cli.replay.trial import Trial
from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit, Quota
from tidegate._core.policy import Policy, resolve
from tidegate._core.policy.fields import shown

_MOST_NAMED = 10
_SHORT_WINDOW_MS = 10_000


class Gaps:
    def __init__(self, policy: Policy, other: Policy | None, logs: Logs) -> None:
        self._policy, self._logs = policy, logs
        self._policies = {"the policy": policy} | ({"the other policy": other} if other else {})
        self._without_tenant = self._without_plan = self._possible_preflights = 0
        self._unknown_plans: dict[str, set[str]] = {name: set() for name in self._policies}
        self._check_plan = lru_cache(1_024)(self._note_unknown_plan)

    def note(self, entry: Entry) -> None:
        if entry.key is not None or entry.tenant is not None:
            self._without_tenant += entry.tenant is None
            if entry.plan is None:
                self._without_plan += 1
            else:
                self._check_plan(entry.plan)
        if entry.is_preflight is None:
            self._possible_preflights += 1

    def warnings(self, trial: Trial) -> Iterator[str]:
        """Yields what the user may be able to put right."""
        logs = self._logs
        for role in ("key", "tenant", "plan", "ip"):
            if (name := getattr(logs.fields, role)) and not logs.seen[role]:
                yield f"No line has a value in {name!r}, which --{role}-field names."
        if count := logs.seen["redacted"]:
            yield f"A named field is REDACTED in {counted(count, 'line')}, and was left out there."
        for owner, plans in self._unknown_plans.items():
            if plans:
                yield f"The default limits stand in for plans that {owner} lacks: {_some(plans)}."
        if count := trial.without_address:
            yield (
                f"No address limit counted {counted(count, 'request')} with no client address. "
                "Name its field with --ip-field."
            )
        if count := logs.too_late:
            yield (
                f"The replay left out {counted(count, 'line')} that came over "
                f"{MAX_LATE_MS // 1000} s late. Name each file, and don't join them in a pipe."
            )

    def unknown(self, trial: Trial) -> Iterator[str]:
        """Yields what the log can't tell, and what the replay did instead."""
        yield from self._about_callers()
        yield from self._about_limits(trial)
        if count := self._possible_preflights:
            yield (
                f"Preflights: {counted(count, 'OPTIONS request')} counted, although the "
                "middleware lets a browser's preflight pass free."
            )
        if count := self._logs.late:
            yield f"Order: {counted(count, 'line')} came late, and counted when read."

    def _about_callers(self) -> Iterator[str]:
        seen = self._logs.seen
        if not (seen["key"] or seen["tenant"]):
            yield (
                "Callers: every request is anonymous, so only address limits apply. "
                "Name the fields with --key-field and --tenant-field."
            )
            return
        yield "Keys and overrides: every key is taken as valid, with only its plan's limits."
        if not seen["key"]:
            yield "Keys: no limit on a key was counted. Name the field with --key-field."
        if count := self._without_tenant:
            yield (
                f"Tenants: no tenant's limit or quota counted {counted(count, 'request')} with a "
                "key alone. Name the field with --tenant-field."
            )
        if (count := self._without_plan) and self._policy.plans:
            yield (
                f"Plans: {counted(count, 'request')} had the default limits. "
                "Use --plan-field or --assume-plan."
            )

    def _about_limits(self, trial: Trial) -> Iterator[str]:
        policy = self._policy
        limits = list(_every_limit(policy))
        if ids := {limit.id for limit in limits if limit.algorithm == "concurrent"}:
            yield f"Concurrency: these concurrent limits were not tried: {_some(ids)}."
        if ids := {limit.id for limit in limits if limit.unit}:
            yield (
                "Amounts: only the estimates in the routes' `amounts` were charged to these "
                f"limits: {_some(ids)}."
            )
        if any(isinstance(limit, Quota) for limit in limits):
            yield (
                "Quotas: each starts empty with the log, has no credits, and follows the calendar "
                "in UTC and not a tenant's billing anchor."
            )
        if routes := {route.key for route in policy.routes if route.requires}:
            yield f"Permissions: `requires` refused nobody on {_some(routes)}."
        refunds = policy.refund_on or any(route.refund_on for route in policy.routes)
        if refunds and (count := trial.without_status):
            yield f"Statuses: `refund_on` could not refund {counted(count, 'request')} with none."
        short = {limit.id for limit in trial.limits if 0 < limit.window_ms < _SHORT_WINDOW_MS}
        if short and not self._logs.has_fractions:
            yield f"Times: they are whole seconds, so these limits are approximate: {_some(short)}."

    def _note_unknown_plan(self, plan: str) -> None:
        for owner, policy in self._policies.items():
            try:
                policy._plan_name(plan)
            except TidegateError:
                if len(self._unknown_plans[owner]) < _MOST_NAMED:
                    self._unknown_plans[owner].add(repr(shown(plan)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _every_limit(policy: Policy) -> Iterator[Limit]:
    yield from policy.ip
    for plan in (None, *policy.plans):
        allowance = resolve(policy, plan)
        yield from allowance.limits + allowance.quotas
    for route in policy.routes:
        yield from route.ip + route.limits


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMED
    return ", ".join(ordered[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
