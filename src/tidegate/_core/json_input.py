"""Reading JSON that came from outside."""

from typing import Any

import msgspec

from tidegate._core.bounds import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from tidegate._core.errors import invalid

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def parse_json(data: bytes, place: str = "body") -> Any:
    """The value in `data`, or VALIDATION_FAILED at `place`."""
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
        _check_shape(data, place)
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"))
    except UnicodeDecodeError as problem:
        raise invalid(place, f"is not UTF-8 (byte {problem.start})") from None
    except msgspec.DecodeError as problem:
        raise invalid(place, f"is not valid JSON: {problem}") from None


def _check_shape(data: bytes, place: str) -> None:
    """Judged on the bytes, since building millions of empty arrays would stall the process."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    depth = 0
    for bracket in brackets[: 2 * MAX_JSON_CONTAINERS]:
        depth += 92 - bracket  # "[" is 91, and "]" is 93.
        if depth > MAX_JSON_DEPTH:
            raise invalid(place, f"is nested more than {MAX_JSON_DEPTH} levels deep")
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise invalid(place, f"has more than {MAX_JSON_CONTAINERS:,} arrays and objects")
