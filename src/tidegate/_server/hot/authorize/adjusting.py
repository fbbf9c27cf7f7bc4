"""Amends, renews and ends an authorized request's reservation, and corrects its usage.

Usage gets a request when it is authorized, at its estimates, since nobody may ever end it. Each
change that the store applies then adds its difference to the same minute.
"""

import asyncio

from msgspec.structs import replace

from tidegate._core.limits import Limit
from tidegate._core.operations import Hold, Operation, Result, compile_limits
from tidegate._core.units import NO_AMOUNTS
from tidegate._core.usage import UsageTally
from tidegate._counters.store import Store
from tidegate._server.hot.authorize.parts import Part
from tidegate._server.hot.authorize.shapes import Change
from tidegate._server.hot.lanes import LaneWaiter
from tidegate._server.hot.verify import Tallies


class Adjusting:
    """Takes one change through a reservation's parts in turn, as the store's waiter for each.

    The waiter gets the result of the last part, or of one that refused or was not counted.
    """

    def __init__(
        self,
        store: Store,
        tallies: Tallies,
        workspace_id: str,
        parts: list[Part],
        change: Change,
        waiter: LaneWaiter,
    ) -> None:
        self._store, self._tallies, self._workspace_id = store, tallies, workspace_id
        self._parts, self._change, self._waiter = parts, change, waiter
        self._amounts = change.amounts if change.step in ("amend", "settle") else None
        self._left = list(parts)
        if change.step == "amend":
            units = tuple(self._amounts or ())
            self._left = [part for part in parts if part.limits.variant(units).units] or parts[-1:]
        self._metered = True
        self._corrected: set[str] = set()

    def start(self) -> None:
        self._store.submit(self._operation(self._left[0]), self)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._waiter.get_loop()

    def done(self) -> bool:
        """An ending is not dropped if its client hangs up."""
        return self._change.step in ("amend", "renew") and self._waiter.done()

    def set_result(self, result: Result) -> None:
        part = self._left.pop(0)
        self._metered &= result.metered
        if result.adjustment is not None and self._change.step != "renew":
            self._correct_usage(part, result)
        if shadows := result.shadow_denied_by:
            # The call moves to the row of those that these shadow limits would have refused.
            self._tally(part).add(*_row(part), True, 0, None, shadow_denied_by=shadows)
            self._tally(part).correct(*_row(part), -1, 0, NO_AMOUNTS)
        if self._left and (result.allowed or self._change.step != "amend"):
            self.start()
        elif not self._waiter.done():
            self._waiter.set_result(result if self._metered else replace(result, metered=False))

    def _operation(self, part: Part) -> Operation:
        change, facts, limits = self._change, part.facts, part.limits
        kind, amounts = change.step, self._amounts or NO_AMOUNTS
        if kind == "cancel" and facts.refundable is not None:
            if change.denied_by is None:
                given = tuple(each for each in limits.given if each.id in facts.refundable)
                limits = compile_limits(given, True, False)
            else:  # Address limits stay spent if a later step refuses.
                kind = "settle"
        return Operation(
            kind,
            limits.for_kind(kind, tuple(amounts)),
            part.namespace,
            facts.tenant,
            facts.key,
            0,
            facts.on_failure,
            amounts,
            Hold(part.id, change.lease_ms),
            facts.billing,
        )

    def _correct_usage(self, part: Part, result: Result) -> None:
        assert result.adjustment is not None
        facts, step, is_last = part.facts, self._change.step, part is self._parts[-1]
        counted, more = result.operation.limits.counted, {}
        for index, rise in result.adjustment.changes:
            unit = counted[index].unit
            if unit and not counted[index].shadow and unit not in self._corrected:
                self._corrected.add(unit)
                more[unit] = rise
        if is_last and step != "amend":
            # The store follows only the units that it limits. Any other is at its first estimate.
            limited = {each.unit for each in self._limits() if not each.shadow}
            final = (self._change.estimates or {}) | (self._amounts or {})
            final = dict.fromkeys(facts.amounts, 0) if step == "cancel" else final
            for unit in final.keys() - limited:
                more[unit] = final[unit] - facts.amounts.get(unit, 0)
        is_cancelled = is_last and step == "cancel"
        if not (more or is_cancelled):
            return
        tally, row = self._tally(part), _row(part)
        is_denied = is_cancelled and self._change.denied_by is not None
        tally.correct(*row, -is_denied, -facts.cost if is_cancelled else 0, more)
        if is_denied:
            limit = next((e for e in self._limits() if e.id == self._change.denied_by), None)
            tally.add(*row, False, 0, limit)

    def _tally(self, part: Part) -> UsageTally:
        return self._tallies(self._workspace_id, part.facts.project_id, part.facts.env)

    def _limits(self) -> list[Limit]:
        return [limit for part in self._parts for limit in part.limits.given]


def _row(part: Part) -> tuple[int, str | None, str | None, str]:
    facts = part.facts
    return facts.at_ms, facts.tenant, facts.key_id, facts.route
