"""Builds the errors with which a pattern is refused."""

from typing import Literal

from tidegate._core.errors import TidegateError


def refused(reason: Literal["invalid", "slow", "too_long"], cause: str) -> TidegateError:
    return TidegateError("PATTERN_REFUSED", f"The pattern {cause}.", {"reason": reason})


def at_index(error: TidegateError, index: int) -> TidegateError:
    message = f"Value {index}: {error.message}"
    return TidegateError(error.code, message, error.details | {"index": index})
