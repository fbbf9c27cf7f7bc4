"""A vendor's own validation errors, as `fieldErrors`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tidegate._core.errors import TidegateError, invalid_fields
from tidegate._core.policy.fields import shown


def invalid_input(problems: Iterable[tuple[Iterable[Any], str]]) -> TidegateError:
    """From (path, message) pairs. An empty path is the body itself."""
    places: dict[str, list[str]] = {}
    for path, message in problems:
        text = message.encode(errors="backslashreplace").decode()
        places.setdefault(".".join(map(shown, path)) or "body", []).append(text)
    return invalid_fields(places)


def invalid_model(errors: Iterable[Mapping[str, Any]], skip: int = 0) -> TidegateError:
    """From pydantic's errors, less the first `skip` steps of each path. No input is repeated."""
    return invalid_input(
        (() if error["type"] == "json_invalid" else error["loc"][skip:], error["msg"])
        for error in errors
    )
