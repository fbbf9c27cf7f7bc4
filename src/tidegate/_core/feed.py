"""The policy feed's protocol: a paged snapshot, then changes. Each carries whole records."""

from typing import Any

import msgspec

from tidegate._core.api_keys import KeyRecord, TenantRecord
from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy
from tidegate._core.project_view import ProjectView

FEED_VERSION = 1
MAX_FEED_WAIT_SECONDS = 25


class FeedPage(msgspec.Struct, kw_only=True):
    version: int = FEED_VERSION
    cursor: str
    sequence: int
    """Changes up to this number are in this page, in earlier ones or in the snapshot's rest."""
    reset: bool = False
    """A snapshot starts here, since there was no cursor or it was too old. Start again."""
    more: bool = False
    """Ask again at once. When false, the pages so far add up to the project's present state."""
    policy: dict[str, Any] | None = None
    tenants: list[TenantRecord] = []
    keys: list[KeyRecord] = []
    removed_tenants: list[str] = []
    """Their keys are gone too."""


decode_page = msgspec.json.Decoder(FeedPage).decode


def apply_page(view: ProjectView, page: FeedPage) -> None:
    if page.policy is not None:
        view.set_policy(Policy.from_dict(page.policy))
    for tenant in page.tenants:
        view.put_tenant(tenant)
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
        if page.version != FEED_VERSION:
            message = f"The server's feed has version {page.version}. Upgrade Tidegate here."
            raise TidegateError("CONFLICT", message)
        if page.reset:
            self._building = ProjectView(Policy.from_dict({}))
        assert self._building is not None, "the first page is a reset"
        apply_page(self._building, page)
        self.cursor = page.cursor
        if not page.more:
            self.view = self._building
