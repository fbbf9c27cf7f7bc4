"""Holds one project's part of the key cache, and keeps a slow read from undoing a change."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tidegate._core.api_keys import KeyRecord, TenantRecord
from tidegate._core.feed import FeedPage
from tidegate._core.policy import Policy
from tidegate._core.project_view import ProjectView
from tidegate._server.time_sharing import in_steps

UNKNOWN_KEY_LOOK_UPS_PER_SECOND = 5
_KEYS_PER_STEP = 500


class CachedProject:
    """A project whose view may lack any record, but holds none that is known to be out of date."""

    def __init__(self, workspace_id: str, project_id: str) -> None:
        self.workspace_id = workspace_id
        self.id = project_id
        self.view = ProjectView(Policy.from_dict({}))
        self.sequence = 0
        self.snapshot_cursor: str | None = None
        self.loaded = False
        """Whether every key's digest is in the filter."""
        self.confirmed_at = self.used_at = -math.inf
        self.policy_changes = self.policy_changes_seen = 0
        self._reads: dict[object, set[str]] = {}
        self.arrivals = 0
        """Rises whenever an imported key arrives, which a look-up under way may have missed."""
        self._spare_look_ups = 0
        self._refill_at = -math.inf

    @contextmanager
    def reading(self) -> Iterator[set[str]]:
        """Collects the ids that change during the block, which a read may have got too early."""
        read = object()
        try:
            yield self._reads.setdefault(read, set())
        finally:
            del self._reads[read]

    def outdate(self, ids: Iterable[str]) -> None:
        for subject_id in ids:
            self.view.drop_key(subject_id)
            self.view.drop_tenant(subject_id)
            for changed in self._reads.values():
                changed.add(subject_id)

    def keep(
        self, keys: Iterable[KeyRecord], tenants: Iterable[TenantRecord], changed: set[str]
    ) -> None:
        for tenant in tenants:
            if tenant.id not in changed:
                self.view.put_tenant(tenant)
        for key in keys:
            if key.id not in changed:
                self.view.put_key(key)

    async def keep_page(self, page: FeedPage, changed: set[str]) -> None:
        """Keeps a page's records, in steps. `changed` must go on being noted meanwhile."""
        async for tenants in in_steps(page.tenants):
            self.keep([], tenants, changed)
        async for keys in in_steps(page.keys, _KEYS_PER_STEP):
            self.keep(keys, [], changed)

    async def follow(self, page: FeedPage, policy: Policy | None, changed: set[str]) -> None:
        """Takes a page of changes, and its policy. `changed` is from the page's `reading`."""
        self.outdate([*(key.id for key in page.keys), *(tenant.id for tenant in page.tenants)])
        self.outdate(page.removed_tenants)
        if policy is not None:
            self.view.set_policy(policy)
        with self.reading() as changed_by_now:
            changed_by_now.update(changed)
            await self.keep_page(page, changed_by_now)
        self.view.drop_tenants_and_their_keys(page.removed_tenants)
        self.sequence = page.sequence

    def may_look_up_unknown(self, now: float) -> bool:
        if now >= self._refill_at:
            self._spare_look_ups, self._refill_at = UNKNOWN_KEY_LOOK_UPS_PER_SECOND, now + 1
        return self._spare_look_ups > 0

    def count_unknown_look_up(self) -> None:
        self._spare_look_ups -= 1
