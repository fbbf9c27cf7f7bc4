"""Defines the policy feed: a paged snapshot, and then changes. Each page has whole records."""

from typing import Any

import msgspec

from tidegate._core.api_keys import KeyRecord, TenantRecord
from tidegate._core.policy import Policy, tenant_overrides
from tidegate._core.project_view import ProjectView

FEED_VERSION = 2
"""Version 1, for SDKs of release 0.1, has the same shape and only the limits that they know."""
MAX_FEED_WAIT_SECONDS = 25


class FeedPage(msgspec.Struct, kw_only=True):
    version: int = FEED_VERSION
    cursor: str
    sequence: int
    """Changes up to this number are in this page, in earlier ones or in the snapshot's rest."""
    reset: bool = False
    """A snapshot starts here, since there was no cursor or it was too old. Start again."""
    more: bool = False
    """Whether to ask again at once. If not, the pages so far give the project's present state."""
    policy: dict[str, Any] | None = None
    tenants: list[TenantRecord] = []
    keys: list[KeyRecord] = []
    removed_tenants: list[str] = []
    """The ids of deleted tenants, whose keys are gone too."""


decode_page = msgspec.json.Decoder(FeedPage).decode


def apply_page(view: ProjectView, page: FeedPage) -> None:
    """Applies all of the page. If any of it is unreadable, it raises and changes nothing."""
    policy = None if page.policy is None else Policy.from_dict(page.policy)
    layers = [tenant_overrides(each.overrides) if each.overrides else None for each in page.tenants]
    if policy is not None:
        view.set_policy(policy)
    for tenant, overrides in zip(page.tenants, layers, strict=True):
        view.put_tenant(tenant, overrides)
    for key in page.keys:
        view.put_key(key)
    view.drop_tenants_and_their_keys(page.removed_tenants)


class Replica:
    """A whole project, kept up by asking for `cursor` and passing each page to `take`.

    `view` is None until a snapshot is whole. During a later snapshot it stays the earlier view.
    """

    def __init__(self) -> None:
        self.view: ProjectView | None = None
        self.cursor: str | None = None
        self._building: ProjectView | None = None

    def take(self, page: FeedPage) -> None:
        """Takes the next page. One that is unreadable raises, and changes nothing."""
        if page.version > FEED_VERSION:
            raise ValueError(f"the feed has version {page.version}; upgrade Tidegate here")
        building = ProjectView(Policy.from_dict({})) if page.reset else self._building
        assert building is not None, "the first page is a reset"
        apply_page(building, page)
        self._building = building
        self.cursor = page.cursor
        if not page.more:
            self.view = self._building
