"""Defines the tables of workflows and runs.

A run is written only under its queue's row lock, and a workflow under `lock_ledger` as well.

Whoever needs the ledger, or several queues, takes `lock_ledger` first. Like the ledger's, these
tables have no foreign key, so deleting is done by hand.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    text,
    true,
)

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.outbound.leases import lease_columns

STAGES = ("waiting", "ready", "calling", "retrying", "sync")

# Spelled out, because a partial index is not used for a bound parameter.
NOT_SUCCEEDED = text("status <> 'succeeded'")
IN_TEST = text("env = 'test'")
NOT_BY_URL = text("source <> 'webhook'")
HAS_REASON = text("reason IS NOT NULL")
_UNFINISHED = text("stage IS NOT NULL")


def _owners() -> list[Column[str]]:
    ids = [Column(name, Id, nullable=False) for name in ("workspace_id", "project_id", "tenant_id")]
    return [*ids, Column("env", Text, nullable=False)]


def _counts(*names: str) -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False, server_default="0") for name in names]


def _index_where_set(*names: str) -> Index:
    is_set = text(f"{names[-1]} IS NOT NULL")
    return Index(None, *names, sqlite_where=is_set, postgresql_where=is_set)


workflows = Table(
    "workflows",
    metadata,
    Column("id", Id, primary_key=True),
    *_owners(),
    Column("queue_id", Id, nullable=False),
    position_column(),
    Column("name", Text, nullable=False),
    Column("url", Text, nullable=False),
    Column("mode", Text, nullable=False),
    Column("on_limit", Text, nullable=False),
    Column("schedule", Text),
    Column("timezone", Text, nullable=False),
    Column("next_tick_ms", BigInteger, index=True),
    Column("event_types", Document),
    Column("secret", Text, nullable=False),
    Column("previous_secret", Text),
    Column("previous_expires_at", Moment),
    Column("token_digest", LargeBinary, nullable=False),
    Column("active", Boolean, nullable=False, server_default=true()),
    Column("created_at", Moment, nullable=False),
    *(Index(None, owner, "position") for owner in ("workspace_id", "project_id", "tenant_id")),
    Index(None, "project_id", "env", "position"),
)

# These workflows' runs are hidden, and are being removed in short steps.
deleted_workflows = Table("deleted_workflows", metadata, Column("id", Id, primary_key=True))

# One for each tenant and env. The queue is leased, not the run, so one node counts all its calls.
run_queues = Table(
    "run_queues",
    metadata,
    Column("id", Id, primary_key=True),
    *_owners(),
    # `turn` is raised by whatever the lease's holder should look at.
    *_counts("last_position", "waiting", "turn"),
    # When the budget may have room for a waiting run, and when the first retry is due.
    Column("release_ms", BigInteger),
    Column("retry_ms", BigInteger),
    *lease_columns(),
    # The runs that `run.failed` events have asked for in one clock minute.
    *_counts("chain_minute_ms", "chain_starts"),
    Index(None, "project_id", "tenant_id"),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Id, primary_key=True),
    *_owners(),
    Column("queue_id", Id, nullable=False),
    Column("workflow_id", Id, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("source", Text, nullable=False),
    Column("event_type", Text),
    Column("status", Text, nullable=False),
    Column("reason", Text),
    # Null once it has ended. `place` orders a stage: it is a position for `waiting` (for the
    # budget), `ready` and `calling`, the time due for `retrying`, and the deadline for `sync`.
    Column("stage", Text),
    Column("place", BigInteger, nullable=False),
    Column("metered", Boolean, nullable=False),
    # Calls begun, and those that failed since the retry schedule last began.
    *_counts("calls", "failures"),
    # How often it was queued again after it had failed.
    *_counts("retries"),
    Column("created_ms", BigInteger, nullable=False),
    Column("started_ms", BigInteger),
    Column("finished_ms", BigInteger),
    Column("attempts", Text, nullable=False, server_default=""),
    Column("content_type", Text),
    Column("content_encoding", Text),
    Column("input", LargeBinary, nullable=False),
    # With `input_bytes`, `input` is empty: it is in `run_inputs` or, with no id, was not kept.
    Column("input_id", Id),
    Column("input_bytes", Integer),
    # What this row added to its tenant's stored bytes, if anything.
    Column("accepted_bytes", Integer),
    Column("refused_bytes", Integer),
    _index_where_set("input_id"),
    *(_index_where_set("tenant_id", "env", size) for size in ("accepted_bytes", "refused_bytes")),
    Index(
        None, "stage", "queue_id", "place", sqlite_where=_UNFINISHED, postgresql_where=_UNFINISHED
    ),
    *(
        Index(None, owner, "position", "id")
        for owner in ("workspace_id", "project_id", "tenant_id", "workflow_id")
    ),
    *(
        Index(
            None,
            *(owner, "status", "position", "id"),
            sqlite_where=NOT_SUCCEEDED,
            postgresql_where=NOT_SUCCEEDED,
        )
        for owner in ("workspace_id", "project_id", "tenant_id")
    ),
    # The rarer env and sources, and failures, at no cost to the usual run.
    *(
        Index(None, "project_id", *columns, "position", "id", sqlite_where=w, postgresql_where=w)
        for columns, w in (
            (["env"], IN_TEST),
            (["env", "source"], NOT_BY_URL),
            (["env", "reason"], HAS_REASON),
        )
    ),
)

# An event's body, stored once for all the runs that it started.
run_inputs = Table(
    "run_inputs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# Refused runs by the minute: async ones with a row in `runs` and without one, sync ones, and those
# that were cut from a chain of failures.
run_refusals = Table(
    "run_refusals",
    metadata,
    Column("queue_id", Id, primary_key=True),
    Column("minute_ms", BigInteger, primary_key=True),
    *_owners(),
    *_counts("recorded", "unrecorded", "sync", "cut"),
    *(Index(None, owner, "minute_ms") for owner in ("workspace_id", "project_id", "tenant_id")),
)
