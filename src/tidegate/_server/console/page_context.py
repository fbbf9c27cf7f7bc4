"""Holds what any page needs to read its request, build its links and make its changes."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from jinja2 import Template
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.errors import TidegateError
from tidegate._core.subjects import project_namespace
from tidegate._server.console import states
from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.forms import Form, State, changed_meanwhile
from tidegate._server.console.rendering import render
from tidegate._server.console.services import Services
from tidegate._server.console.submissions import (
    acting_once,
    forget_submission,
    record_submission,
    submission_id,
)
from tidegate._server.db.pages import Paging
from tidegate._server.db.rows import not_found
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.workspaces.projects import Project
from tidegate._server.web.fields import Name, validate

Record = TypeVar("Record")

_TEXT = TypeAdapter(Name)


class Visitor(Actor, Protocol):
    """Who is signed in."""

    @property
    def csrf_token(self) -> str: ...


@dataclass
class PageContext:
    """Describes one request for a page inside a project and env. A subclass gives its `root`."""

    notices: ClassVar[Mapping[str, str]] = {}
    """An address names a notice and never holds its words, so a link can't put words on a page."""

    request: Request
    services: Services
    session: Visitor
    form: Form
    project: Project
    env: Env

    @property
    def root(self) -> str:
        """The path that each of `url`'s starts with."""
        raise NotImplementedError

    @property
    def workspace_id(self) -> str:
        return self.session.workspace_id

    @property
    def namespace(self) -> str:
        return project_namespace(self.workspace_id, self.project.id, self.env)

    @property
    def now(self) -> datetime:
        return moment(self.services.clock())

    @property
    def notice(self) -> str | None:
        return self.notices.get(self.request.query_params.get("done", ""))

    @property
    def is_answer(self) -> bool:
        """Whether this page is the answer to a form."""
        return self.request.method == "POST" or "done" in self.request.query_params

    @cached_property
    def once(self) -> str:
        """Names this page view, so that each of its forms is accepted only once."""
        return secrets.token_urlsafe(16)

    def query(self, name: str, shape: TypeAdapter[Any] = _TEXT) -> Any:
        """Returns a validated query parameter, or None if it is blank."""
        text = self.request.query_params.get(name, "").strip()
        return validate(shape, text, name) if text else None

    def paging(self, name: str = "after") -> Paging:
        return Paging(ROWS_PER_PAGE, self.request.query_params.get(name))

    def require_own(self, noun: str, project_id: str, env: str | None = None) -> None:
        """Raises NOT_FOUND for a record that belongs to another project or env."""
        if project_id != self.project.id or env not in (None, self.env):
            raise not_found(noun)

    def url(self, path: str = "", **query: Any) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return self.root + path + (given and f"?{given}")

    def url_with(self, path: str, **changes: Any) -> str:
        """Returns the URL of `path` with this request's query, after applying `changes` to it."""
        kept = {**self.request.query_params, "done": None} | changes
        given = urlencode({name: value for name, value in kept.items() if value})
        return self.url(path) + (given and f"?{given}")

    def render(self, template: str | Template, path: str, /, **values: Any) -> Response:
        """Renders a page. `path` is the page's own address, even when an action is rendering it."""
        status = self.form.error.status if self.form.error else 200
        return render(
            template, status, ctx=self, form=self.form, path=path, states=states, **values
        )

    def redirect(self, notice: str, path: str) -> Response:
        """Leads to another page after a successful action. It shows the named notice, if any.

        Every action needs a name, which tells the page that its form's draft was accepted.
        """
        return RedirectResponse(self.url(path, done=notice), 303)

    def back(self, notice: str, path: str) -> Response:
        """Leads back to the form's own page, with its filters and its place in each list."""
        return RedirectResponse(self.url_with(path, done=notice), 303)

    def actor(self, check: Callable[[], Awaitable[None]] | None = None) -> Actor:
        """Returns who makes this form's one change. A service refuses it if the form is a repeat.

        `check` runs under the workspace's lock, and raises to refuse the change.
        """
        return acting_once(self.session, self._submission, check)

    async def actor_on(
        self, read: Callable[[], Awaitable[Record]], state_of: Callable[[Record], State]
    ) -> Actor:
        """Returns an `actor` for a form that showed a record, as `state_of` describes it.

        It first rebases the form on the record, so read the form's values afterwards. The change
        is refused if that state differs again by the time that it is made.
        """
        state = state_of(await read())

        async def is_unchanged() -> None:
            if state_of(await read()) != state:
                raise changed_meanwhile()

        actor = self.actor(is_unchanged)
        self.form.rebase(state)
        return actor

    @asynccontextmanager
    async def only_once(self) -> AsyncIterator[None]:
        """Refuses a repeat of a form whose action takes no actor, as starting a run does."""
        database, digest = self.services.database, self._submission
        if digest:
            async with database.write() as connection:
                await record_submission(connection, digest, self.now)
        try:
            yield
        except TidegateError as error:
            if digest and error.status < 500:  # After any other, the action may have happened.
                async with database.write() as connection:
                    await forget_submission(connection, digest)
            raise

    @cached_property
    def _submission(self) -> bytes | None:
        return submission_id(self.form, self.request.url.path)
