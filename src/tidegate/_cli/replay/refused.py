"""Counts refusals by caller. A long log may have any number of them, so they are kept on disk."""

import re
import sqlite3
from collections.abc import Callable
from typing import Any, Literal

from tidegate._cli.replay.times import time_text
from tidegate._cli.replay.trial import Client

_ROWS_IN_MEMORY = 2_000
_POSSIBLE_SECRET = re.compile(r"[\w.+=~-]{20,}")

_CREATE = """
CREATE TABLE refusals (
    client INTEGER, limit_id, tenant, key, plan, address,
    refused, newly_refused, refused_before, first_ms,
    PRIMARY KEY (client, limit_id)
) WITHOUT ROWID
"""
_ADD = """
INSERT INTO refusals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    refused = refused + excluded.refused,
    newly_refused = newly_refused + excluded.newly_refused,
    refused_before = refused_before + excluded.refused_before
"""
_RANK = """
SELECT tenant, key, max(plan) AS plan, address, sum(refused) AS refused,
    sum(newly_refused) AS newly_refused, sum(refused_before) AS refused_before,
    group_concat(nullif(limit_id, '')) AS limits,
    min(iif(refused, first_ms, NULL)) AS first_refused_at
FROM refusals GROUP BY client HAVING sum({0}) > 0
ORDER BY sum({0}) DESC, tenant, key, address LIMIT ?
"""

Measure = Literal["refused", "newly_refused"]


class RefusedCallers:
    """`show_key` turns a key into what may be stored and printed."""

    def __init__(self, show_key: Callable[[str], str]) -> None:
        self._show_key = show_key
        self._recent: dict[tuple[Client, str | None], list[int]] = {}
        self._database = sqlite3.connect("")  # With no name, it is deleted when it is closed.
        self._database.row_factory = sqlite3.Row
        self._database.execute(_CREATE)

    def add(self, client: Client, limit_id: str | None, was_refused: bool, at_ms: int) -> None:
        """Counts a request that the policy refused by `limit_id`, or that the other one refused."""
        row = self._recent.get((client, limit_id))
        if row is None:
            if len(self._recent) >= _ROWS_IN_MEMORY:
                self._store_recent()
            row = self._recent[client, limit_id] = [0, 0, 0, at_ms]
        if limit_id is not None:
            row[0] += 1
            row[1] += not was_refused
        row[2] += was_refused

    def total(self, column: Measure | Literal["refused_before"]) -> tuple[int, int]:
        """Returns the number of such requests, and of the callers who made them."""
        self._store_recent()
        query = f"SELECT total({column}), count(DISTINCT client) FROM refusals WHERE {column} > 0"
        requests, callers = self._database.execute(query).fetchone()
        return int(requests), callers

    def ranking(self, measure: Measure, most: int) -> list[dict[str, Any]]:
        self._store_recent()
        return [
            dict(row)
            | {"limits": sorted(row["limits"].split(","))}
            | {"first_refused_at": time_text(row["first_refused_at"])}
            for row in self._database.execute(_RANK.format(measure), [most])
        ]

    def close(self) -> None:
        self._database.close()

    def _store_recent(self) -> None:
        rows = (
            (
                hash((client.tenant, client.key, client.address)),
                limit_id or "",
                client.tenant,
                client.key and self._show_key(client.key),
                client.plan,
                client.address,
                *counts,
            )
            for (client, limit_id), counts in self._recent.items()
        )
        with self._database:
            self._database.executemany(_ADD, rows)
        self._recent.clear()


def without_secrets(text: str) -> str:
    """Shortens each word that is long enough to be an API key."""
    return _POSSIBLE_SECRET.sub(lambda found: shortened(found[0]), text)


def shortened(key: str) -> str:
    return key if len(key) < 20 else f"{key[: min(8, len(key) // 5)]}…{key[-4:]}"
