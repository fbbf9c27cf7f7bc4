"""Reads a submitted form, and keeps the errors that were found in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl

from fastapi import Request
from pydantic import BaseModel, TypeAdapter

from tidegate._core.errors import TidegateError, invalid
from tidegate._server.time_sharing import off_loop_if_large
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import validate

Shape = TypeVar("Shape", bound=BaseModel)

_MAX_FIELDS = 50
_is_number = re.compile(r"[0-9]{1,18}|[0-9]{1,3}(,[0-9]{3}){1,5}").fullmatch


class Form:
    def __init__(self, values: dict[str, str] | None = None) -> None:
        self.values = values or {}
        self.name: str | None = None
        """Which of the page's forms this is, once it was refused."""
        self.error: TidegateError | None = None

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

    def body(self, shape: type[Shape], *fields: str, **others: Any) -> Shape:
        """Builds and validates an API request body from these text fields and `others`."""
        return validate(TypeAdapter(shape), {name: self.text(name) for name in fields} | others)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Catches an error that the operator can correct, and keeps it for the page to show."""
        try:
            yield
        except TidegateError as error:
            if error.status not in (400, 403, 409, 413, 429):
                raise
            self.name, self.error = name, error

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
        if self.error is None or any(map(self.problems, self.values)):
            return None
        if wait := self.error.details.get("retryAfterSeconds"):
            return f"The tenant's budget is spent. It has room again in {wait:,} s."
        return self.error.message
