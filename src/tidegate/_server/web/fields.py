"""Defines the types that request bodies are made of. Nothing is coerced."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails

from tidegate._core.api_keys import MAX_METADATA_BYTES
from tidegate._core.bounds import AMOUNT, MAX_AMOUNTS_PER_CHECK, Range, as_integer
from tidegate._core.errors import TidegateError, invalid_fields
from tidegate._core.periods import RFC_3339
from tidegate._core.permissions import MAX_PERMISSIONS, PERMISSION_PATTERN, PERMISSION_RULE
from tidegate._core.subjects import UUID_PATTERN
from tidegate._core.units import UNIT_PATTERN, read_amounts

T = TypeVar("T")

MAX_NAME_LENGTH = 200
_MOST_FIELDS = 1_000
ONE_LINE = r"^[^\x00-\x1f\x7f]*$"

# Stored times and cursors count from the epoch, and adding a period to one must not overflow.
_EARLIEST, _TOO_LATE = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME_MISTAKES = (
    (RFC_3339.pattern, "there is no such date or time"),
    (_DATE, "it has no time of day"),
    (rf"{_DATE}[T ][0-9:.]+", "it has no zone, so add Z for UTC"),
    (rf"{_DATE}[T ][0-9:.]+ \d\d:\d\d", "in a URL, write the + of a zone as %2B"),
    (rf"{_DATE}[T ]\d\d:\d\d(Z|[+-].*)", "it has no seconds"),
)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, value: Any) -> Any:
        # pydantic would name each unknown field, in one call that no other thread can interrupt.
        if isinstance(value, dict) and len(value) > _MOST_FIELDS:
            raise ValueError(
                f"has {len(value):,} fields, and only {len(cls.model_fields)} are known"
            )
        return value


class NewBody(Body):
    """A body that creates something. An optional field that is null counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        return {name: v for name, v in value.items() if v is not None or name not in optional}


def unchanged() -> Any:
    """Returns the default for a PATCH field that can't be null. Read such a body with `given`."""
    return Field(default_factory=lambda: None)


def given(body: Body) -> dict[str, Any]:
    """Returns the fields that the request has, null ones included."""
    return {name: value for name, value in body if name in body.model_fields_set}


def says(rule: str) -> WrapValidator:
    """Reports any failure of the constraints before it as `rule`."""

    def validate(value: Any, inner: ValidatorFunctionWrapHandler) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(rule) from None

    return WrapValidator(validate)


def within(bounds: Range) -> tuple[Any, ...]:
    """Returns annotations for an integer, as in `Annotated[int, *within(…)]`. `1.0` is one."""
    return Field(ge=bounds.least, le=bounds.most), BeforeValidator(as_integer), says(bounds.rule)


Uuid = Annotated[
    str,
    Field(pattern=f"^{UUID_PATTERN}$", json_schema_extra={"format": "uuid"}),
    AfterValidator(lambda text: text.lower()),  # pydantic is slow to read str.lower's signature.
    says("must be a UUID, with hyphens"),
]
Name = Annotated[
    str,
    Field(min_length=1, max_length=MAX_NAME_LENGTH, pattern=ONE_LINE),
    says(f"must be 1 to {MAX_NAME_LENGTH} characters of text, on one line"),
]
Permissions = Annotated[
    list[Annotated[str, Field(pattern=f"^{PERMISSION_PATTERN}$"), says(PERMISSION_RULE)]],
    Field(max_length=MAX_PERMISSIONS),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]


def _checked_metadata(value: Any) -> Any:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    if (size := len(msgspec.json.encode(value))) > MAX_METADATA_BYTES:
        raise ValueError(f"must be at most {MAX_METADATA_BYTES:,} bytes as JSON, not {size:,}")
    return value


Metadata = Annotated[
    dict[str, Any],
    PlainValidator(_checked_metadata),
    WithJsonSchema({"type": ["object", "null"], "examples": [{"region": "eu"}]}),
]
"""A vendor's own JSON object. Null is the same as an empty one."""
StoredMetadata = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]


def _parse_time(value: Any) -> datetime:
    if isinstance(value, str) and RFC_3339.fullmatch(value):
        with suppress(ValueError):
            value = datetime.fromisoformat(value.upper())
    if not (isinstance(value, datetime) and value.tzinfo):
        rule = "must be an RFC 3339 time with its zone, such as 2030-01-31T12:00:00Z"
        causes = (cause for shape, cause in _TIME_MISTAKES if re.fullmatch(shape, str(value)[:64]))
        raise ValueError("; ".join([rule, *islice(causes, 1)]))
    if not _EARLIEST <= value < _TOO_LATE:
        raise ValueError(f"must be in the years {_EARLIEST.year} to {_TOO_LATE.year - 1}, in UTC")
    at = value.astimezone(UTC)
    return at.replace(microsecond=at.microsecond // 1000 * 1000)


def _parse_time_or_date(value: Any) -> datetime:
    value = value.strip() if isinstance(value, str) else value
    is_date = isinstance(value, str) and re.fullmatch(_DATE, value)
    return _parse_time(f"{value}T00:00:00Z" if is_date else value)


Time = Annotated[datetime, BeforeValidator(_parse_time)]
RangeBound = Annotated[
    datetime,
    BeforeValidator(_parse_time_or_date),
    Field(description="A time, or a date such as 2030-01-31 for its midnight in UTC."),
]
"""One end of a report's range."""


def read_with(read: Callable[[dict[str, Any]], Any]) -> PlainValidator:
    """Reads an object with one of the core's readers, and reports its errors by their fields."""

    def validate(value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        try:
            return read(value)
        except TidegateError as error:
            problems = [
                InitErrorDetails(
                    type="value_error",
                    loc=tuple(filter(None, place.split("."))),
                    input=None,
                    ctx={"error": problem},
                )
                for place, (problem,) in error.details["fieldErrors"].items()
            ]
            raise ValidationError.from_exception_data("object", problems) from None

    return PlainValidator(validate)


_AMOUNTS_SCHEMA = {
    "type": "object",
    "maxProperties": MAX_AMOUNTS_PER_CHECK,
    "propertyNames": {"pattern": f"^{UNIT_PATTERN}$"},
    "additionalProperties": {"type": "integer", "minimum": AMOUNT.least, "maximum": AMOUNT.most},
    "examples": [{"tokens": 500}],
}
Amounts = Annotated[
    dict[str, int],
    read_with(lambda given: read_amounts(given, "")),
    WithJsonSchema(_AMOUNTS_SCHEMA),
]


def validate(shape: TypeAdapter[T], value: Any, place: str = "body") -> T:
    try:
        return shape.validate_python(value)
    except ValidationError as error:
        raise field_errors(error.errors(include_url=False, include_input=False), place) from None


def field_errors(problems: Iterable[Mapping[str, Any]], whole: str = "body") -> TidegateError:
    """Turns pydantic's errors into VALIDATION_FAILED. `whole` is the place of the value itself."""
    places: dict[str, list[str]] = {}
    for problem in problems:
        place = ".".join(str(step)[:MAX_NAME_LENGTH] for step in problem["loc"]) or whole
        text = _PLAINER.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        places.setdefault(place, []).append(text.replace("Input should", "must", 1))
    return invalid_fields(places)


_PLAINER = {
    "missing": "is required",
    "extra_forbidden": "is not a known field",
    "model_type": "must be an object",
    "model_attributes_type": "must be an object",
}
