"""Rebuilds the client's request from what a proxy tells forward-auth."""

from collections.abc import Mapping
from typing import Any

from tidegate._core.errors import invalid
from tidegate._core.policy.raw_paths import raw_path
from tidegate._sdk.enforcement.request import AsgiHeaders, Request

_METHOD = (b"x-forwarded-method", b"x-original-method")
_TARGET = (b"x-forwarded-uri", b"x-original-uri", b"x-original-url")
_LENGTH = b"x-forwarded-content-length"

_Pairs = list[tuple[bytes, bytes]]


def forwarded_request(scope: Mapping[str, Any]) -> Request:
    """Returns the client's request.

    A sub-path is the client's own path, sent with its own method. With none, headers give both.
    """
    pairs: _Pairs = scope["headers"]
    method = scope["method"]
    # The sub-path follows /v1/forward-auth/{project_id}.
    path = "/" + b"".join(scope["raw_path"].split(b"/", 4)[4:]).decode(errors="replace")
    if path == "/":
        method = _agreed(_values(pairs, _METHOD), "X-Forwarded-Method") or method
        path = _agreed({*map(raw_path, _values(pairs, _TARGET))}, "X-Forwarded-Uri") or path
    lengths = [(b"content-length", value) for name, value in pairs if name == _LENGTH and value]
    pairs = lengths + pairs
    peer = scope.get("client")
    return Request(method.upper(), path, AsgiHeaders(pairs), peer[0] if peer else None)


def _values(pairs: _Pairs, names: tuple[bytes, ...]) -> set[str]:
    return {value.decode(errors="replace") for name, value in pairs if name in names and value}


def _agreed(values: set[str], place: str) -> str | None:
    """Returns the one value. A proxy sets one of the names, so a second value is the client's."""
    if len(values) > 1:
        raise invalid(place, "is given twice, or contradicts its X-Original-… counterpart")
    return next(iter(values), None)
