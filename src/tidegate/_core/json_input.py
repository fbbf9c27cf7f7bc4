"""Reading JSON that came from outside."""

from typing import Any

import msgspec

from tidegate._core.bounds import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from tidegate._core.errors import invalid

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def parse_json(data: bytes, place: str = "body") -> Any:
    """Returns the value in `data`, or raises VALIDATION_FAILED at `place`."""
    return _decode(data, place, Any)


def raw_json(data: bytes, place: str = "body") -> msgspec.Raw:
    """Checks that `data` is JSON, and returns it unparsed, so that no digit of it is lost."""
    raw: msgspec.Raw = _decode(data, place, msgspec.Raw)
    return raw


def raw_fields(data: bytes, place: str = "body") -> dict[str, msgspec.Raw]:
    """Returns the fields of a JSON object, with each value unparsed."""
    fields: dict[str, msgspec.Raw] = _decode(data, place, dict[str, msgspec.Raw], "an object")
    return fields


def raw_items(data: bytes, place: str) -> list[msgspec.Raw]:
    """Returns the items of a JSON array, each unparsed."""
    items: list[msgspec.Raw] = _decode(data, place, list[msgspec.Raw], "an array")
    return items


def _decode(data: bytes, place: str, shape: Any, expected: str | None = None) -> Any:
    check_nesting(data, place)
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=shape)
    except UnicodeDecodeError as problem:
        raise invalid(place, f"is not UTF-8 (byte {problem.start})") from None
    except msgspec.DecodeError as problem:
        if expected and isinstance(problem, msgspec.ValidationError):
            raise invalid(place, f"must be {expected}") from None
        raise invalid(place, f"is not valid JSON: {problem}") from None


def check_nesting(data: bytes, place: str, max_depth: int = MAX_JSON_DEPTH) -> None:
    """Refuses JSON that is nested too deeply, or that has too many arrays and objects.

    It looks only at the bytes, since building millions of empty arrays would stall the process.
    """
    if data.count(b"[") + data.count(b"{") <= max_depth:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    depth = 0
    for bracket in brackets[: 2 * MAX_JSON_CONTAINERS]:
        depth += 92 - bracket  # "[" is 91, and "]" is 93.
        if depth > max_depth:
            raise invalid(place, f"is nested more than {max_depth} levels deep")
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise invalid(place, f"has more than {MAX_JSON_CONTAINERS:,} arrays and objects")
