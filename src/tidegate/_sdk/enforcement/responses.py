"""Builds the headers that are added to a response, and the errors that are sent in its place."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tidegate._core.errors import TidegateError, envelope, invalid_fields
from tidegate._core.headers import header_template, result_headers
from tidegate._core.operations import CompiledLimit, Headline, LimitSet, Result
from tidegate._core.policy.fields import shown
from tidegate._core.refusals import rate_limited, refusal
from tidegate._sdk.enforcement.outcome import Denial, Outcome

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


_Field = tuple[bytes, bytes]
EncodedAnswer = tuple[int, list[_Field], bytes]


def error_answer(error: TidegateError) -> Answer:
    body = msgspec.json.encode(envelope(error))
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Answer(error.status, headers | error.headers, body)


def limit_headers(outcome: Outcome, origin: str | None) -> dict[str, str]:
    """Returns the headers that describe the outcome. `origin` is the request's Origin header."""
    headers = {} if outcome.result is None else result_headers(outcome.result)
    if origin is not None and headers:
        headers["Access-Control-Expose-Headers"] = _EXPOSED
    return headers


def encoded_limit_headers(outcome: Outcome, origin: str | None) -> Iterable[_Field]:
    """Returns `limit_headers` for ASGI. An ordinary pass only fills in a template."""
    result = outcome.result
    if result is None or origin is not None or not result.allowed:
        return encode_headers(limit_headers(outcome, origin))
    headline = result.headline()
    return () if headline is None else _filled_in(result, headline)


def encode_headers(headers: dict[str, str]) -> list[_Field]:
    return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]


def _encoded(answer: Answer) -> EncodedAnswer:
    return answer.status, encode_headers(answer.headers), answer.body


@lru_cache(maxsize=8_192)
def _rate_limited(scope: str, seconds: int) -> EncodedAnswer:
    return _encoded(error_answer(rate_limited(scope, seconds)))


def _filled_in(result: Result, headline: Headline) -> Iterable[_Field]:
    limits = result.operation.limits
    periods = result.period_lengths() if limits.with_periods else ()
    size, left, reset, policy, state = _template(limits, periods, headline.limit)
    return (
        size,
        (left, b"%d" % headline.remaining),
        (reset, b"%d" % headline.reset_at_seconds),
        policy,
        (state[0], state[1] % (headline.remaining, headline.reset_after_seconds)),
    )


@lru_cache(maxsize=4_096)
def _template(
    limits: LimitSet, periods: tuple[int, ...], headline: CompiledLimit
) -> tuple[_Field, bytes, bytes, _Field, _Field]:
    """Returns the fields in their order. One whose value is just a number gives only its name."""
    size, left, reset, policy, state = encode_headers(header_template(limits, periods, headline))
    return size, left[0], reset[0], policy, state


class Refusals:
    """Turns refusals into responses that a browser may read.

    A refusal never reaches the application's CORS code. It therefore repeats what the application
    last granted that origin, and grants no more.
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
        """Returns the response to a request that was refused."""
        error = outcome.refusal
        if isinstance(error, Denial):
            assert outcome.result is not None
            error = refusal(outcome.result, error.scope)
        assert error is not None
        status, headers, body = self.answer_error(error, origin)
        return Answer(status, limit_headers(outcome, origin) | headers, body)

    def answer_error(self, error: TidegateError, origin: str | None) -> Answer:
        status, headers, body = error_answer(error)
        if origin is not None:
            headers |= {"Vary": "Origin"} | self._grants_for(origin)
            if "X-RateLimit-Limit" in headers:
                headers["Access-Control-Expose-Headers"] = _EXPOSED
        return Answer(status, headers, body)

    def encoded_answer(self, outcome: Outcome, origin: str | None) -> EncodedAnswer:
        """Returns `answer` for ASGI. An ordinary 429 only fills in a template."""
        denial, result = outcome.refusal, outcome.result
        if origin is None and type(denial) is Denial and result is not None:
            headline = result.headline()
            if headline and headline.retry_after_ms is not None and not headline.limit.quota:
                scope = denial.scope or headline.limit.source.scope
                status, headers, body = _rate_limited(scope, headline.reset_after_seconds)
                return status, [*_filled_in(result, headline), *headers], body
        return _encoded(self.answer(outcome, origin))

    def _grants_for(self, origin: str) -> dict[str, str]:
        if origin in self._named:
            return dict(zip(_GRANTS, (origin, "true"), strict=True))
        return self._granted.get(origin) or ({_GRANTS[0]: "*"} if "*" in self._named else {})


def invalid_input(problems: Iterable[tuple[Iterable[Any], str]]) -> TidegateError:
    """Reports a vendor's own (path, message) errors. An empty path is the body itself."""
    places: dict[str, list[str]] = {}
    for path, message in problems:
        text = message.encode(errors="backslashreplace").decode()
        places.setdefault(".".join(map(shown, path)) or "body", []).append(text)
    return invalid_fields(places)


def invalid_model(errors: Iterable[Mapping[str, Any]], skip: int = 0) -> TidegateError:
    """Reports pydantic's errors, less the first `skip` steps of each path. It repeats no input."""
    return invalid_input(
        (() if error["type"] == "json_invalid" else error["loc"][skip:], error["msg"])
        for error in errors
    )
