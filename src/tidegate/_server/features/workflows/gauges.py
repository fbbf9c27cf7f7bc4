"""Reads the runs' gauges for `/metrics`."""

from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import func, select

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.features.workflows.queues import first_position_at
from tidegate._server.features.workflows.shapes import Status
from tidegate._server.features.workflows.tables import STAGES, runs
from tidegate._server.features.workspaces.tables import workspaces

_RECENT_MS = 300_000


async def run_gauges(database: Database, clock: Clock) -> list[Metric]:
    unfinished = select(runs.c.stage, func.count()).where(runs.c.stage.is_not(None))
    recent = select(runs.c.status, func.count()).where(
        runs.c.workspace_id.in_(select(workspaces.c.id)),  # So that an index applies.
        runs.c.position >= first_position_at(clock() - _RECENT_MS),
    )
    gauges: list[Metric] = []
    async with database.read() as connection:
        for name, meaning, query, label, values in (
            ("unfinished", "Runs that have not ended.", unfinished, "stage", STAGES),
            ("recent", "Runs created in the last 5 minutes.", recent, "status", get_args(Status)),
        ):
            rows = await connection.execute(query.group_by(runs.c[label]))
            counts = {row[0]: row[1] for row in rows}
            gauge = GaugeMetricFamily(f"tidegate_runs_{name}", meaning, labels=[label])
            for value in values:
                gauge.add_metric([value], counts.get(value, 0))
            gauges.append(gauge)
    return gauges
