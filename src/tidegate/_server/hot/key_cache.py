"""Keeps API keys off the database, by following the feed of each project that is verified here.

Records are held up to a bound, and past it are looked up one by one. Every key's digest also goes
into a filter, so an unknown key is refused with no SQL and takes no record's place. A few unknown
keys a second are looked up anyway, in case another node has only just made them.
Text that is not shaped like Tidegate's keys gets those only in a project that has imported keys.
"""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable, Iterable
from functools import partial
from typing import Any, Protocol

import msgspec

from tidegate._core.api_keys import Digests, KeyRecord, TenantRecord, is_imported
from tidegate._core.errors import TidegateError
from tidegate._core.feed import FeedPage
from tidegate._core.policy import Policy
from tidegate._core.project_view import ProjectView
from tidegate._server.hot.cached_project import CachedProject
from tidegate._server.hot.digest_filter import DigestFilter
from tidegate._server.time_sharing import off_loop_if_large
from tidegate._server.web.shared_calls import SharedCalls

POLL_SECONDS = 0.5
MAX_STALE_SECONDS = 2.0
MAX_CACHED_PROJECTS = 1_000
MAX_CACHED_RECORDS = 250_000
_MAX_KNOWN_ABSENT = 10_000
_PATIENCE_SECONDS = 5.0
_STEPS = 20

_Call = Callable[..., Coroutine[Any, Any, None]]


class Source(Protocol):
    async def read(self, workspace_id: str, project_id: str, cursor: str | None) -> FeedPage: ...

    async def heads(self, project_ids: Collection[str]) -> dict[str, int]: ...

    async def look_up(
        self, project_id: str, digests: Digests
    ) -> tuple[KeyRecord, TenantRecord] | None: ...


class NotCached(TidegateError):
    """The answer needs the database. `fetch` gets it one step nearer."""

    def __init__(self, fetch: Callable[[], Awaitable[None]]) -> None:
        super().__init__("DATABASE_UNAVAILABLE")
        self.fetch = fetch


class KeyCache:
    def __init__(self, source: Source, monotonic: Callable[[], float]) -> None:
        self._source = source
        self._monotonic = monotonic
        self._projects: dict[str, CachedProject] = {}
        self._filter = DigestFilter()
        # Ids and secrets are shown only after their commit, so one that is absent stays absent.
        # An imported key is the exception, and `_add_digest` takes it out.
        self._absent: dict[Hashable, None] = {}
        self._calls = SharedCalls[None]()
        self._closed = False

    def view_now(self, workspace_id: str, project_id: str, digests: Digests) -> ProjectView:
        """Returns a view that can judge `digests` until the next `await`.

        Raises NotCached if that needs the database, and NOT_FOUND if the project does not exist.
        """
        project, now = self._projects.get(project_id), self._monotonic()
        if project is None or project.workspace_id != workspace_id:
            if (workspace_id, project_id) in self._absent:
                raise TidegateError("NOT_FOUND", "There is no such project in this workspace.")
            raise self._needs(self._open, workspace_id, project_id)
        project.used_at = now
        if (
            now - project.confirmed_at >= MAX_STALE_SECONDS
            or project.policy_changes != project.policy_changes_seen
        ):
            raise self._needs(self._catch_up, project)
        view = project.view
        for digest in digests:
            if view.holds(digest):
                return view
        if all((project_id, digest) in self._absent for digest in digests):
            return view
        is_under_way = self._calls.is_running((self._look_up, project, digests))
        if is_under_way or any(digest in self._filter for digest in digests):
            raise self._needs(self._look_up, project, digests)
        may_be_new = view.has_imported_keys or not project.loaded or not is_imported(digests[0])
        if may_be_new and project.may_look_up_unknown(now):
            raise NotCached(partial(self._look_up_unknown, project, digests))
        if not project.loaded:
            raise self._needs(self._load, project)
        return view

    async def view(self, workspace_id: str, project_id: str, digests: Digests) -> ProjectView:
        """Does as `view_now` does, after fetching whatever it lacks."""
        for _ in range(_STEPS):
            try:
                return self.view_now(workspace_id, project_id, digests)
            except NotCached as missing:
                await missing.fetch()
        raise TidegateError("DATABASE_UNAVAILABLE")

    def notice(self, project_id: str, kind: str, subject_id: str, digest: bytes | None) -> None:
        """Takes note of a change that this node has committed."""
        project = self._projects.get(project_id)
        if project is None:
            self._absent.pop((project_id, digest), None)
            return
        if digest is not None:
            self._add_digest(project, digest)
        if kind == "project":
            self._forget(project)
        elif kind == "policy":
            project.policy_changes += 1
        else:
            project.outdate([subject_id])

    async def poll(self) -> None:
        """Makes one query for all projects, and starts a read for each that has changed."""
        projects = list(self._projects.values())
        if not projects:
            return
        asked_at = self._monotonic()
        heads = await self._source.heads([project.id for project in projects])
        for project in projects:
            if heads.get(project.id) == project.sequence:
                project.confirmed_at = max(project.confirmed_at, asked_at)
            else:
                self._start(self._catch_up, project)
            if not project.loaded:
                self._start(self._load, project)

    async def aclose(self) -> None:
        self._closed = True
        await self._calls.drain(_PATIENCE_SECONDS)

    def _needs(self, call: _Call, *arguments: Hashable) -> NotCached:
        return NotCached(partial(self._join, call, *arguments))

    async def _join(self, call: _Call, *arguments: Hashable) -> None:
        await self._calls.join((call, *arguments), partial(call, *arguments), _PATIENCE_SECONDS)

    def _start(self, call: _Call, *arguments: Hashable) -> None:
        self._calls.start((call, *arguments), partial(call, *arguments))

    async def _open(self, workspace_id: str, project_id: str) -> None:
        project = CachedProject(workspace_id, project_id)
        page = await self._read(project, None)
        if page is None:
            return
        project.view.set_policy(await _parsed(page.policy or {}))
        await self._take_snapshot_page(project, page, set())
        if len(self._projects) >= MAX_CACHED_PROJECTS:
            self._forget(min(self._projects.values(), key=lambda each: each.used_at))
        # It starts unconfirmed: changes made during that read were not noticed.
        self._projects[project_id] = project
        project.sequence, project.used_at = page.sequence, self._monotonic()
        self._trim()
        self._start(self._load, project)

    async def _load(self, project: CachedProject) -> None:
        while not (project.loaded or self._closed) and self._projects.get(project.id) is project:
            with project.reading() as changed:
                page = await self._read(project, project.snapshot_cursor)
                if page is not None:
                    await self._take_snapshot_page(project, page, changed)

    async def _take_snapshot_page(
        self, project: CachedProject, page: FeedPage, changed: set[str]
    ) -> None:
        self._learn(project, page.keys)
        if self._size() < MAX_CACHED_RECORDS:
            await project.keep_page(page, changed)
            self._trim()
        project.snapshot_cursor = page.cursor
        project.loaded = page.cursor == str(page.sequence)

    async def _catch_up(self, project: CachedProject) -> None:
        while not self._closed:
            asked_at, policy_changes = self._monotonic(), project.policy_changes
            with project.reading() as changed:
                page = await self._read(project, str(project.sequence))
                document = None if page is None else page.policy
                policy = None if document is None else await _parsed(document)
            if page is None or page.reset:
                self._forget(project)
                return
            self._learn(project, page.keys)
            await project.follow(page, policy, changed)
            self._trim()
            if not page.more:
                project.confirmed_at, project.policy_changes_seen = asked_at, policy_changes
                return

    async def _look_up_unknown(self, project: CachedProject, digests: Digests) -> None:
        project.count_unknown_look_up()
        await self._join(self._look_up, project, digests)

    async def _look_up(self, project: CachedProject, digests: Digests) -> None:
        arrivals = project.arrivals
        with project.reading() as changed:
            found = await self._source.look_up(project.id, digests)
        if found is None:
            for digest in digests:
                if arrivals == project.arrivals or digest not in self._filter:
                    self._note_absent(project.id, digest)
        else:
            self._trim()
            self._learn(project, [found[0]])
            project.keep([found[0]], [found[1]], changed)

    async def _read(self, project: CachedProject, cursor: str | None) -> FeedPage | None:
        """Returns a page of the project's feed, or None if the project is gone."""
        try:
            return await self._source.read(project.workspace_id, project.id, cursor)
        except TidegateError as error:
            if error.code != "NOT_FOUND":
                raise
        self._forget(project)
        self._note_absent(project.workspace_id, project.id)
        return None

    def _learn(self, project: CachedProject, keys: Iterable[KeyRecord]) -> None:
        for key in keys:
            self._add_digest(project, key.digest)
            if key.previous_digest:
                self._add_digest(project, key.previous_digest)

    def _add_digest(self, project: CachedProject, digest: bytes) -> None:
        self._filter.add(digest)
        if is_imported(digest):
            self._absent.pop((project.id, digest), None)
            project.arrivals += 1

    def _note_absent(self, *name: Hashable) -> None:
        if len(self._absent) >= _MAX_KNOWN_ABSENT:
            del self._absent[next(iter(self._absent))]
        self._absent[name] = None

    def _forget(self, project: CachedProject) -> None:
        if self._projects.get(project.id) is project:
            del self._projects[project.id]

    def _size(self) -> int:
        return sum(project.view.size for project in self._projects.values())

    def _trim(self) -> None:
        while self._size() > MAX_CACHED_RECORDS:
            max((each.view for each in self._projects.values()), key=lambda v: v.size).shed()


async def _parsed(document: dict[str, Any]) -> Policy:
    return await off_loop_if_large(len(msgspec.json.encode(document)), Policy.from_dict, document)
