"""Encodes and decodes the attempts that are kept with a delivery or a run.

Each attempt is one line of JSON. This is a stored format.
"""

import msgspec

from tidegate._server.db.schema import moment
from tidegate._server.features.webhooks.shapes import Attempt
from tidegate._server.outbound.sender import HttpResult


def attempt_line(reply: HttpResult, turn: int) -> str:
    attempt = {
        "turn": turn,
        "at": moment(reply.at_ms),
        "duration_ms": reply.duration_ms,
        "status": reply.status,
        # With a status, the attempt has its result, however the body ended.
        "error": None if reply.status else reply.error,
        "response": reply.body.decode(errors="replace"),
        "truncated": bool(reply.status and reply.failure),
    }
    return msgspec.json.encode(attempt).decode() + "\n"


def read_attempts(lines: str) -> list[Attempt]:
    # A line is there twice if the answer to its commit was lost. `turn` tells others apart.
    return [Attempt.model_validate_json(line) for line in dict.fromkeys(lines.split("\n")) if line]
