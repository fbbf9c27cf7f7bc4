"""Reads JSON that came from outside, within bounds on its size and nesting."""

from functools import cache
from typing import Any

import msgspec

from tidegate._core.bounds import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_FIELDS
from tidegate._core.errors import invalid

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}":'))
_OPEN, _COLON = b"[:"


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


def raw_items(data: bytes, place: str, most: int) -> list[msgspec.Raw]:
    """Returns the items of a JSON array, each unparsed. It stops at one more than `most`."""
    return items_in(_decode(data, place, array_start(most + 1), "an array"))


@cache
def array_start(length: int) -> Any:
    """Returns a type that keeps only an array's first items, so a huge one is not built."""
    fields = [(f"item_{index}", msgspec.Raw, None) for index in range(length)]
    return msgspec.defstruct("ArrayStart", fields, array_like=True)


def items_in(start: msgspec.Struct) -> list[msgspec.Raw]:
    return [item for item in msgspec.structs.astuple(start) if item is not None]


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
    """Refuses JSON that is nested too deeply, has too many arrays and objects, or a huge object.

    It looks only at the bytes, since building any of those would stall the whole process.
    """
    if data.count(b"[") + data.count(b"{") <= max_depth and data.count(b":") <= MAX_JSON_FIELDS:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    structure = b"".join(marks.split(b'"')[::2])
    fields, of_outer = 0, list[int]()  # The fields so far in this object, and in those around it.
    for mark in structure[: 2 * MAX_JSON_CONTAINERS + structure.count(b":")]:
        if mark == _COLON:
            fields += 1
            if fields > MAX_JSON_FIELDS:
                raise invalid(place, f"has an object with more than {MAX_JSON_FIELDS:,} fields")
        elif mark == _OPEN:
            of_outer.append(fields)
            fields = 0
            if len(of_outer) > max_depth:
                raise invalid(place, f"is nested more than {max_depth} levels deep")
        elif of_outer:
            fields = of_outer.pop()
        else:
            break  # It closes more than it opened, and the decoder will say where.
    if structure.count(b"[") > MAX_JSON_CONTAINERS:
        raise invalid(place, f"has more than {MAX_JSON_CONTAINERS:,} arrays and objects")
