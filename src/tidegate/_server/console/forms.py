"""Reads a submitted form, and keeps what its page must show if it is sent back."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl

import msgspec
from fastapi import Request
from pydantic import BaseModel, TypeAdapter

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.json_input import parse_json
from tidegate._server.time_sharing import off_loop_if_large
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import validate

Shape = TypeVar("Shape", bound=BaseModel)
State = Mapping[str, str]
"""What a form shows of a record: the text of each field, and any fact that it relies on."""

_MAX_FIELDS = 50
_is_number = re.compile(r"[-+]?([0-9]{1,18}|[0-9]{1,3}(,[0-9]{3}){1,5})").fullmatch


class Link(NamedTuple):
    """Names a record for people."""

    text: str
    url: str | None = None
    note: str | None = None
    """Tells it from another of the same name, or says that it was deleted."""


class _Unconfirmed(Exception):
    """Ends an attempt whose effects have yet to be shown."""


def changed_meanwhile(problems: Mapping[str, list[str]] | None = None) -> TidegateError:
    message = "Nothing was done, because this changed after the page was opened. It is current now."
    return TidegateError("CONFLICT", message, {"fieldErrors": problems or {}})


class Form:
    """Holds a form's values. The macros of `forms.html` add three hidden fields to every form.

    `once` names the page view, `seen` is the `State` that the form showed, and `confirmed` is the
    digest of the values whose effects it showed.
    """

    def __init__(self, values: dict[str, str] | None = None) -> None:
        self.values = values or {}
        self.once = self.values.pop("once", None)
        self._seen = self.values.pop("seen", None)
        self._confirmed = self.values.pop("confirmed", None)
        self.name: str | None = None
        """Which of the page's forms this is, once it is sent back."""
        self.error: TidegateError | None = None
        self.mentions: dict[str, Link] = {}
        """The records that the error's message names, by id."""
        self.effects: Sequence[str] = ()
        """What the form would do, if it is sent back to be confirmed."""
        self.is_placed = False
        """Whether the page still has this form. If not, the page itself shows the error."""

    @classmethod
    async def read(cls, request: Request, max_bytes: int) -> Self:
        body = await read_body(request, max_bytes)
        try:
            parse = partial(parse_qsl, body.decode(), True, max_num_fields=_MAX_FIELDS)
            return cls(dict(await off_loop_if_large(len(body), parse)))
        except ValueError:
            raise invalid("body", "must be a form") from None

    def text(self, field: str) -> str | None:
        return self.values.get(field, "").strip() or None

    def number(self, field: str) -> int | str | None:
        """Returns a field as an integer.

        Other text is returned as it is, for validation to refuse.
        """
        text = self.text(field)
        return int(text.replace(",", "")) if text and _is_number(text) else text

    def names(self, field: str) -> list[str] | None:
        """Returns the names in a field, which commas or spaces separate."""
        return self.values.get(field, "").replace(",", " ").split() or None

    def text_or_json(self, field: str) -> Any:
        """Returns a field as text or, if it starts as a JSON list or object does, parsed."""
        text = self.text(field)
        return parse_json(text.encode(), field) if text and text.startswith(("[", "{")) else text

    def body(self, shape: type[Shape], *fields: str, **others: Any) -> Shape:
        """Builds and validates an API request body from these text fields and `others`."""
        return validate(TypeAdapter(shape), {name: self.text(name) for name in fields} | others)

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.values, order="sorted")).hexdigest()

    def rebase(self, current: State) -> None:
        """Gives each field that was not edited its current value, so that saving keeps it.

        Raises CONFLICT if someone else has changed an edited field, or a fact that has no field.
        """
        try:
            seen = msgspec.json.decode(self._seen or "{}", type=dict[str, str])
        except msgspec.DecodeError:
            raise invalid("seen", "must be the state that the page gave the form") from None
        problems = {}
        for name, now in current.items():
            before, typed = seen.get(name, now), self.values.get(name)
            if typed is not None and typed.strip() == before.strip():
                self.values[name] = now
            elif now != before and (typed is None or typed.strip() != now):
                how = f"changed to {now}" if now else "cleared"
                problems[name] = [f"was {how} while you edited. Save again to replace that."]
        if problems:
            raise changed_meanwhile(problems)

    def confirm(self, effects: Sequence[str]) -> None:
        """Sends the form back with its effects, unless it showed them for these same values."""
        if effects and self._confirmed not in (None, self.digest):
            self.effects = effects
            raise _Unconfirmed

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Catches an error that the user can correct, and keeps it for the page to show."""
        try:
            yield
        except _Unconfirmed:
            self.name = name
        except TidegateError as error:
            if error.status not in (400, 403, 404, 409, 413, 429):
                raise
            # To offer a repeated form again would invite a second try.
            self.name, self.error = None if error.details.get("isRepeat") else name, error

    def place(self, name: str | None) -> bool:
        """Returns whether the form that is being rendered is the one that was sent back."""
        is_this = name is not None and name == self.name
        self.is_placed |= is_this
        return is_this

    def problems(self, field: str) -> list[str]:
        places = self.error.details.get("fieldErrors", {}) if self.error else {}
        return [
            text
            for place, texts in places.items()
            if place == field or place.startswith(f"{field}.")
            for text in texts
        ]

    @property
    def other_problem(self) -> str | None:
        """Returns the error's message, unless the error is shown beside the fields."""
        if self.error is None or (self.is_placed and any(map(self.problems, self.values))):
            return None
        if wait := self.error.details.get("retryAfterSeconds"):
            return f"The tenant's budget is spent. It has room again in {wait:,} s."
        return self.error.message
