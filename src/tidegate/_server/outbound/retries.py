"""Computes how long to wait before a failed call is made again."""

import random
from collections.abc import Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime

from tidegate._server.outbound.sender import HttpResult

MAX_RETRY_AFTER_SECONDS = 3_600
_JITTER = 0.1


def retry_wait_ms(delays: Sequence[float], failures: int, reply: HttpResult) -> int | None:
    """Returns the wait after that many failures in a row, or None if the delays have run out."""
    if failures > len(delays):
        return None
    delay = delays[failures - 1] * (1 + random.random() * _JITTER)
    return round(max(delay, min(_retry_after_seconds(reply), MAX_RETRY_AFTER_SECONDS)) * 1000)


def _retry_after_seconds(reply: HttpResult) -> float:
    value = reply.headers.get("Retry-After", "").strip()
    try:
        if value.isdecimal():
            return float(value)
        at = parsedate_to_datetime(value)
        return at.replace(tzinfo=at.tzinfo or UTC).timestamp() - reply.at_ms / 1000
    except (ValueError, OverflowError):
        return 0
