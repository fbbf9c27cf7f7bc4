"""What may be told of a target's URL to others: its path or password may be a secret."""

from collections.abc import Mapping
from typing import Any

from yarl import URL


def origin(url: str) -> str:
    return str(URL(url).origin())


def redacted(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A webhook's or a workflow's fields, for its audit entry."""
    return {name: origin(value) if name == "url" else value for name, value in fields.items()}
