"""Validates a published event. The outbox and the server judge it by the same rules."""

import difflib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Context, Decimal
from functools import lru_cache
from operator import itemgetter
from uuid import UUID

import msgspec

from tidegate._core.errors import TidegateError, invalid, invalid_fields
from tidegate._core.json_input import check_nesting
from tidegate._core.subjects import is_uuid

MAX_TYPE_LENGTH = 128
MAX_DATA_BYTES = 256 * 1024
# With its envelope, an event this large still fits the input of a run.
MAX_WRITTEN_DATA_BYTES = 1_000 * 1024
MAX_DATA_DEPTH = 32
MAX_EVENTS_PER_BATCH = 100

TYPE_PATTERN = r"[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*"
TYPE_RULE = (
    "must be names of letters, digits, _ and -, joined by dots, such as invoice.paid, "
    f"and at most {MAX_TYPE_LENGTH} characters"
)
OWN_TYPES = frozenset(
    {
        "key.created",
        "key.rotated",
        "key.revoked",
        "tenant.plan_changed",
        "limit.exceeded",
        "quota.threshold",
        "credits.exhausted",
        "webhook.circuit_opened",
        "run.failed",
    }
)

_TYPE = re.compile(TYPE_PATTERN)
_TOO_LARGE = f"is larger than {MAX_DATA_BYTES // 1024} KB as JSON"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode_keeping_digits = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
# An exponent that Decimal cannot hold gives NaN, which equals nothing.
_NO_TRAPS = Context(traps=[])


class PublishedEvent(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A valid event. `data` is the JSON that receivers get, byte for byte."""

    id: str | None
    tenant_id: str
    env: str
    type: str
    data: bytes


def published_event(
    *, tenant_id: object, type: object, data: object, env: object = None, id: object = None
) -> PublishedEvent:
    """Returns the event, or raises VALIDATION_FAILED with every bad field.

    `data` is a Python value, or `msgspec.Raw` JSON that is kept as it was written. None leaves
    `env` or `id` out.
    """
    problems: dict[str, list[str]] = {}
    for place, value in {"tenant_id": tenant_id, **({} if id is None else {"id": id})}.items():
        if not (isinstance(value, UUID) or (isinstance(value, str) and is_uuid(value))):
            problems[place] = ["must be a UUID, with hyphens"]
    if not (isinstance(type, str) and is_event_type(type)):
        problems["type"] = [TYPE_RULE]
    elif type in OWN_TYPES:
        problems["type"] = ["is one of Tidegate's own event types, which can't be published"]
    if env not in (None, "live", "test"):
        problems["env"] = ["must be 'live' or 'test'"]
    try:
        encoded = _checked_json(bytes(data)) if isinstance(data, msgspec.Raw) else encode_data(data)
    except TidegateError as error:
        problems |= error.details["fieldErrors"]
    if problems:
        raise invalid_fields(problems)
    assert isinstance(type, str)
    return PublishedEvent(
        id=None if id is None else str(id).lower(),
        tenant_id=str(tenant_id).lower(),
        env="test" if env == "test" else "live",
        type=str.__str__(type),  # The value of an enum's member, not its name.
        data=encoded,
    )


def is_event_type(text: str) -> bool:
    """Says whether `text` has the shape of a type. Tidegate's own types have it too."""
    return len(text) <= MAX_TYPE_LENGTH and _TYPE.fullmatch(text) is not None


def type_warnings(event_types: Iterable[str] | None) -> list[str]:
    """Warns of each subscribed type that looks like one of Tidegate's own, but is not.

    Such a type is still allowed, since a vendor may publish it.
    """
    return [
        f"Tidegate sends no {each} event, so one comes only if you publish it. "
        f"Did you mean {nearest}?"
        for each in event_types or ()
        if each not in OWN_TYPES and (nearest := _nearest_own_type(each))
    ]


@lru_cache(maxsize=4_096)
def _nearest_own_type(event_type: str) -> str | None:
    """Returns an own type that is spelled much like this one, or else has its first name."""
    spelled = event_type.lower()
    family = [each for each in OWN_TYPES if each.partition(".")[0] == spelled.partition(".")[0]]
    nearest = difflib.get_close_matches(spelled, OWN_TYPES, n=1, cutoff=0.8)
    return next(iter(nearest or difflib.get_close_matches(spelled, family, n=1, cutoff=0)), None)


def encode_data(data: object) -> bytes:
    """Encodes a Python value as compact JSON in UTF-8, with its keys in their own order."""
    _measure(data, (), MAX_DATA_BYTES)
    try:
        encoded = _encode(data).encode()
    except UnicodeEncodeError:
        raise invalid("data", "holds a lone surrogate, which is not Unicode text") from None
    except ValueError:
        raise invalid("data", "holds an integer with too many digits") from None
    if len(encoded) > MAX_DATA_BYTES:
        raise invalid("data", _TOO_LARGE)
    return encoded


def is_same_data(one: bytes, other: bytes) -> bool:
    """Returns whether two JSON texts differ at most in spacing, escapes and the order of keys.

    Numbers are compared exactly, so `1.5` is `1.50`, but `1.0` is not `1.000000000000000001`.
    """
    return one == other or _comparable(one) == _comparable(other)


def _comparable(text: bytes) -> object:
    # Each kind is tagged, since Python holds 1, 1.0 and True to be equal.
    return json.loads(
        text,
        parse_int=lambda digits: ("integer", Decimal(digits)),
        parse_float=lambda digits: ("decimal", Decimal(digits, _NO_TRAPS)),
        object_pairs_hook=lambda pairs: ("object", sorted(pairs, key=itemgetter(0))),
    )


def _checked_json(text: bytes) -> bytes:
    """Returns valid JSON unchanged, if it is within the bounds on an event's data."""
    if len(text) > MAX_WRITTEN_DATA_BYTES:
        most = MAX_WRITTEN_DATA_BYTES // 1024
        raise invalid("data", f"is larger than {most:,} KB, with its spaces and escapes")
    check_nesting(text, "data", MAX_DATA_DEPTH)
    size = len(text)
    if size > MAX_DATA_BYTES:
        with suppress(msgspec.ValidationError):  # It has an integer of thousands of digits.
            size = len(msgspec.json.encode(_decode_keeping_digits(text)))
    if size > MAX_DATA_BYTES:
        raise invalid("data", _TOO_LARGE)
    return text


def _measure(value: object, path: tuple[str | int, ...], room: int) -> int:
    """Returns the room left after `value`, by a low estimate that bounds the work on a huge one."""
    room -= 1
    if isinstance(value, str):
        room -= len(value)
    elif isinstance(value, dict | list | tuple):
        if len(path) == MAX_DATA_DEPTH:
            raise invalid("data", f"is nested more than {MAX_DATA_DEPTH} levels deep")
        if isinstance(value, dict):
            for key, item in value.items():
                if not isinstance(key, str):
                    raise _not_json(path, f"keys must be strings, not {type(key).__name__}")
                room = _measure(item, (*path, key), room - len(key))
        else:
            for index, item in enumerate(value):
                room = _measure(item, (*path, index), room)
    elif isinstance(value, int):
        room -= value.bit_length() // 4
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _not_json(path, f"must be a finite number, not {value}")
    elif value is not None:
        raise _not_json(path, f"must be a JSON value, not {type(value).__name__}")
    if room < -1:
        raise invalid("data", _TOO_LARGE)
    return room


def _not_json(path: tuple[str | int, ...], problem: str) -> TidegateError:
    return invalid(".".join(["data", *(str(step)[:64] for step in path)]), problem)
