"""`limit.exceeded`: once for each subject, limit and window, whichever nodes saw the denials."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.limits import Limit
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.schema import moment, rfc_3339
from tidegate._server.features.events.ledger import Event, Ledger, own_event
from tidegate._server.features.events.tables import limit_notices

# For a limit that the project's policy doesn't have, such as one given to `check`.
UNKNOWN_LIMIT_WINDOW_SECONDS = 3_600
_KEPT_FOR_LATE_REPORTS_MS = 86_400_000


class Denial(NamedTuple):
    """It has a tenant, a key or both."""

    at_ms: int
    tenant_id: str | None
    key_id: str | None
    limit_id: str
    limit: Limit | None

    @property
    def scope(self) -> str:
        per_tenant = self.limit is not None and self.limit.scope == "tenant"
        return "tenant" if self.tenant_id and (per_tenant or not self.key_id) else "key"

    @property
    def subject_id(self) -> str | None:
        return self.tenant_id if self.scope == "tenant" else self.key_id

    @property
    def window_ms(self) -> int:
        return self.limit.window_ms if self.limit else UNKNOWN_LIMIT_WINDOW_SECONDS * 1000

    @property
    def start_ms(self) -> int:
        """A sliding limit has no window of its own, so the first denial starts one."""
        is_fixed = self.limit is not None and self.limit.algorithm == "fixed"
        return self.at_ms - (self.at_ms % self.window_ms if is_fixed else 0)


async def report_denials(
    ledger: Ledger,
    connection: AsyncConnection,
    workspace_id: str,
    project_id: str,
    env: str,
    denials: Sequence[Denial],
) -> None:
    """In the caller's transaction. Denials that were already reported take no lock."""
    if not (denials and await _unreported(connection, project_id, env, denials)):
        return
    await lock_ledger(connection, workspace_id)
    if fresh := await _unreported(connection, project_id, env, denials):
        kept_from = ledger.clock() + _KEPT_FOR_LATE_REPORTS_MS
        rows = [
            {"project_id": project_id, "env": env, "subject_id": each.subject_id}
            | {"start_ms": each.start_ms, "limit_id": each.limit_id}
            | {"expires_ms": kept_from + each.window_ms}
            for each in fresh
        ]
        await connection.execute(limit_notices.insert(), rows)
        new = [_event(project_id, env, each) for each in fresh]
        await ledger.append(connection, workspace_id, new)


async def _unreported(
    connection: AsyncConnection, project_id: str, env: str, denials: Sequence[Denial]
) -> list[Denial]:
    c = limit_notices.c
    near = select(*c["subject_id", "limit_id", "start_ms"]).where(
        c.project_id == project_id,
        c.env == env,
        c.subject_id.in_({each.subject_id for each in denials}),
        c.start_ms > min(each.start_ms - each.window_ms for each in denials),
        c.start_ms < max(each.start_ms + each.window_ms for each in denials),
    )
    # Notices by the window that they start in: one that is near lies in the same or a neighbour.
    windows = {(each.subject_id, each.limit_id): each.window_ms for each in denials}
    starts: defaultdict[tuple[object, int], list[int]] = defaultdict(list)
    for subject_id, limit_id, start in await connection.execute(near):
        if window := windows.get((subject_id, limit_id)):
            starts[(subject_id, limit_id), start // window].append(start)
    fresh = []
    for each in sorted(denials, key=lambda each: each.at_ms):
        name, start = (each.subject_id, each.limit_id), each.start_ms
        window = windows[name]
        nearby = (other for step in (-1, 0, 1) for other in starts[name, start // window + step])
        if all(abs(other - start) >= window for other in nearby):
            starts[name, start // window].append(start)
            fresh.append(each)
    return fresh


def _event(project_id: str, env: str, denial: Denial) -> Event:
    data = {
        "limit_id": denial.limit_id,
        "scope": denial.scope,
        "key_id": denial.key_id,
        "limit": denial.limit and denial.limit.limit,
        "window_ms": denial.limit and denial.limit.window_ms,
        "at": rfc_3339(moment(denial.at_ms), "seconds"),
    }
    return own_event("limit.exceeded", project_id, denial.tenant_id, env, data)
