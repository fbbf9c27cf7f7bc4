"""What an outcome adds to the application's response, or answers in its place."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from tidegate._core.errors import TidegateError, envelope
from tidegate._core.headers import header_fields
from tidegate._core.terms import Terms
from tidegate._sdk.enforcement.enforcer import Outcome

_EXPOSED = (
    "X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, "
    "RateLimit, RateLimit-Policy, Retry-After"
)
_GRANTS = ("access-control-allow-origin", "access-control-allow-credentials")
_MOST_ORIGINS, _LONGEST_ORIGIN = 1_024, 300


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def error_answer(error: TidegateError) -> Answer:
    body = msgspec.json.encode(envelope(error))
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Answer(error.status, headers | error.headers, body)


def limit_headers(outcome: Outcome, origin: str | None) -> dict[str, str]:
    """`origin` is the request's Origin header."""
    headers = {} if outcome.verdict is None else outcome.verdict.headers
    if origin is not None and headers:
        headers["Access-Control-Expose-Headers"] = _EXPOSED
    return headers


def encoded_limit_headers(outcome: Outcome, origin: str | None) -> Iterable[tuple[bytes, bytes]]:
    """`limit_headers` for ASGI. An ordinary pass only fills its numbers into a template."""
    verdict = outcome.verdict
    if verdict is None or origin is not None or not (verdict.allowed and verdict._readings):
        return encode_headers(limit_headers(outcome, origin))
    terms, readings = verdict._terms, verdict._readings
    shown, remaining = 0, terms.rules[0].limit - readings[0][0]
    for index in range(1, len(readings)):
        if (left := terms.rules[index].limit - readings[index][0]) < remaining:
            shown, remaining = index, left
    names, values = _template(terms, shown)
    whole_at = readings[shown][1] + 999
    values %= (remaining, whole_at // 1000, remaining, (whole_at - verdict.now_ms) // 1000)
    return zip(names, values.split(b"\n"))  # noqa: B905


def encode_headers(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]


@lru_cache(maxsize=4_096)
def _template(terms: Terms, shown: int) -> tuple[list[bytes], bytes]:
    fields = encode_headers(header_fields(terms, terms.rules[shown], "%d", "%d", "%d"))
    return [name for name, _ in fields], b"\n".join(value for _, value in fields)


class Refusals:
    """A refusal never reaches CORS code inside the application, so a browser would hide it.

    It therefore repeats what the application last granted that origin, and grants no more.
    """

    def __init__(self, cors_origins: Iterable[str] = ()) -> None:
        self._named = frozenset(cors_origins)
        self._granted: dict[str, dict[str, str]] = {}

    def note_grants(self, origin: str, response_headers: Iterable[tuple[str, str]]) -> None:
        grants = {name: value for name, value in response_headers if name.lower() in _GRANTS}
        if grants and len(origin) <= _LONGEST_ORIGIN:
            if len(self._granted) >= _MOST_ORIGINS:
                self._granted.clear()
            self._granted[origin] = grants

    def answer(self, outcome: Outcome, origin: str | None) -> Answer:
        assert outcome.refusal is not None
        status, headers, body = error_answer(outcome.refusal)
        headers = limit_headers(outcome, origin) | headers
        if origin is not None:
            headers |= {"Vary": "Origin"} | self._grants_for(origin)
        return Answer(status, headers, body)

    def _grants_for(self, origin: str) -> dict[str, str]:
        if origin in self._named:
            return dict(zip(_GRANTS, (origin, "true"), strict=True))
        return self._granted.get(origin) or ({_GRANTS[0]: "*"} if "*" in self._named else {})
