"""Posts the routine accounts, which are nearly all, with less work than `postings.commit` needs.

An account is routine if all of its news is of its running period, the books have its rows, the
store holds all that the books will then know, no event is due, and no other account in the posting
can spend from its balance. So it needs no new row, repair or notice. The books end up just as
`postings.commit` would leave them.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.accounts import Account
from tidegate._core.quotas import REQUESTS
from tidegate._server.db.engines import prepare_for_bulk
from tidegate._server.features.quotas import books
from tidegate._server.features.quotas.figures import (
    NO_SPENDING,
    Figures,
    Sources,
    balance_figures,
    credits_change,
    included_in,
    period_figures,
)
from tidegate._server.features.quotas.live import running_account
from tidegate._server.features.quotas.notices import due_percents, next_mark
from tidegate._server.features.quotas.postings import (
    PostingId,
    Sighting,
    claim,
    own_projects,
    payer_of,
)
from tidegate._server.features.quotas.unposted import AccountName


class _Ids(NamedTuple):
    project: str
    period: str
    balance: str


class _Candidate(msgspec.Struct, gc=False):
    """An account that is routine unless the books show otherwise."""

    position: int
    sighting: Sighting
    account: Account
    ids: _Ids
    reported: Figures | None
    granted: int
    has_credits: bool


class RoutinePosting:
    """Writes the routine accounts among its sightings. It counts once, however often committed."""

    def __init__(self, id: PostingId) -> None:
        self._id = id
        self._sightings: list[Sighting] = []
        self._candidates: list[_Candidate] = []
        self._others: dict[int, str] = {}
        """The id of the balance of each sighting that is no candidate, by its position."""
        self._declined: list[int] = []
        """The positions of the candidates that the last attempt left out of the books.

        They outlast the attempt, since it may have been committed although it seemed to fail.
        """

    def add(self, sightings: Sequence[Sighting]) -> None:
        for position, sighting in enumerate(sightings, len(self._sightings)):
            if (candidate := _candidate(position, sighting)) is None:
                payer, unit = payer_of(*sighting.name[:2]), sighting.seen.quota.unit or REQUESTS
                self._others[position] = books.balance_id(payer, unit)
            else:
                self._candidates.append(candidate)
        self._sightings += sightings

    def has_news(self) -> bool:
        return bool(self._candidates)

    def rest(self) -> list[Sighting]:
        """Returns the sightings that were not routine, once this is surely committed."""
        return [self._sightings[each] for each in sorted([*self._others, *self._declined])]

    async def commit(self, connection: AsyncConnection, now: int) -> None:
        await prepare_for_bulk(connection)
        named = {each.ids.project for each in self._candidates}
        owned = await own_projects(connection, self._id.workspace_id, named)
        candidates = [each for each in self._candidates if each.ids.project in owned]
        if any(each.reported for each in candidates) and not await claim(connection, self._id, now):
            return  # The last attempt was committed, so what it declined is still left to post.
        period_ids = [each.ids.period for each in candidates]
        balance_ids = [each.ids.balance for each in candidates if each.has_credits]
        spenders = Counter([*balance_ids, *self._others.values()])
        periods = await books.read_periods(connection, period_ids, lock=True)
        balances = await books.read_balances(connection, balance_ids, lock=True)
        balance_rows: dict[str, Sources] = {}
        period_rows, self._declined = [], []
        for each in candidates:
            stored = periods.get(each.ids.period)
            if stored is None or (each.has_credits and spenders[each.ids.balance] > 1):
                self._declined.append(each.position)
                continue
            before, notified, size = stored
            quota, observed = each.sighting.seen.quota, period_figures(each.account)
            sources = before.updated(each.reported, observed).with_included(included_in(observed))
            if (
                sources.known() != observed
                or due_percents(quota, each.account.used, notified)
                or (each.has_credits and not _post_balance(each, before, balances, balance_rows))
            ):
                self._declined.append(each.position)
            elif sources != before or size != quota.limit:
                row = books.period_row(each.ids.period, sources, observed, quota.limit)
                period_rows.append(row)
        await books.write_periods(connection, period_rows)
        await books.write_balances(connection, balance_rows)


def _candidate(position: int, sighting: Sighting) -> _Candidate | None:
    seen, account = sighting.seen, sighting.reading.account
    if account is None or seen.billing is None or running_account(sighting.reading) is not account:
        return None
    start, generation, reported = account.period_start, account.generation, None
    for use in seen.periods():
        if use.period_start != start or use.generation != generation or use.moves:
            return None
        reported = use.figures()
    ids = _ids(sighting.name, seen.quota.unit or REQUESTS, seen.quota.period, start, generation)
    granted = seen.billing.granted_for(seen.quota)
    has_spent = account.spent or account.spent_refunded or account.credits
    has_credits = bool(granted or has_spent or seen.credits or seen.credits_refunded)
    return _Candidate(position, sighting, account, ids, reported, granted, has_credits)


@lru_cache(maxsize=16_384)
def _ids(name: AccountName, unit: str, period: str | None, start: int, generation: int) -> _Ids:
    payer = payer_of(name[0], name[1])
    period_id = books.period_id(payer, unit, period, start, generation)
    return _Ids(payer.project_id, period_id, books.balance_id(payer, unit))


def _post_balance(
    candidate: _Candidate,
    period_before: Sources,
    balances: dict[str, books.StoredBalance],
    changed: dict[str, Sources],
) -> bool:
    """Puts an account's new balance in `changed`, or returns False if that is not routine."""
    balance_id, account = candidate.ids.balance, candidate.account
    observed = balance_figures(account)
    if balance_id not in balances:  # A balance has no row until some of it is spent.
        return observed == NO_SPENDING and not (account.credits or account.credits_refunded)
    before, notified = balances[balance_id]
    reported = credits_change(period_before.known(), period_figures(account))
    sources = before.updated(reported, observed)
    mark = next_mark(account.spent, candidate.granted, notified)
    if sources.known() != observed or mark != notified:
        return False
    if sources != before:
        changed[balance_id] = sources
    return True
