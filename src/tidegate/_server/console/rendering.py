"""Templates, and how values read in them. Everything that a template prints is escaped."""

import re
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import msgspec
from fastapi import Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from tidegate._core.events import type_warnings
from tidegate._core.rates import rates_text
from tidegate._core.subjects import UUID_PATTERN
from tidegate._server.outbound.guard import origin
from tidegate._server.time_sharing import off_loop

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))

id_pieces = re.compile(f"({UUID_PATTERN})").split
"""Splits a text into its ids, and the words between them."""


class PendingPage(HTMLResponse):
    """A response whose headers can be set now, and whose template is rendered by `finished`."""

    def __init__(self, template: str | Template, status: int, values: dict[str, Any]) -> None:
        super().__init__(status_code=status)
        self.template, self.values = template, values


def render(template: str | Template, status: int = 200, /, **values: Any) -> HTMLResponse:
    return PendingPage(template, status, values)


async def finished(response: Response) -> Response:
    """Renders a pending page in a thread, since a large policy or input makes a long one."""
    if isinstance(page := response, PendingPage):
        text = await off_loop(lambda: templates.get_template(page.template).render(page.values))
        page.body = page.render(text)
        page.headers["Content-Length"] = str(len(page.body))
    return response


def _time(at: datetime | str) -> Markup:
    if isinstance(at, str):
        try:
            at = datetime.fromisoformat(at)
        except ValueError:  # An audit entry that was tampered with.
            return Markup.escape(at)
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(), time_text(at))


def time_text(at: datetime) -> str:
    return f"{at.day} {at:%b %Y, %H:%M:%S %Z}"


def duration(ms: int) -> str:
    """Rounded up to a second, in its two largest units."""
    rest, parts = -(-ms // 1000), list[str]()
    for name, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip() or "0 s"


def _short(number: int) -> str:
    for suffix, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return str(number)


def endpoint(url: str) -> str:
    """Without the password or the query, which may be secrets."""
    return origin(url) + urlsplit(url).path


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _as_json(value: Any, indent: int = 2) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"root": "/console", "site_name": "Tidegate"}
templates.filters |= {
    "pieces": id_pieces,
    "time": _time,
    "failure": str,  # The portal rewords it.
    "duration": duration,
    "counted": counted,
    "json": _as_json,
    "number": "{:,}".format,
    "endpoint": endpoint,
    "short": _short,
    "rates": rates_text,
    "type_warnings": type_warnings,
}
