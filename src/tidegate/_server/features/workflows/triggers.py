"""Starts the runs that events trigger."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.usage import MINUTE_MS
from tidegate._counters.clock import Clock
from tidegate._server.features.events.ledger import Event
from tidegate._server.features.workflows.calls import FAILURE_TYPE, may_start_runs
from tidegate._server.features.workflows.queues import lock_queue, queue_id_of
from tidegate._server.features.workflows.refusals import count_refusals
from tidegate._server.features.workflows.run_request import (
    SMALL_INPUT_BYTES,
    Input,
    RunRequest,
    SharedInput,
)
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.tables import run_queues, workflows
from tidegate._server.outbound.wakeups import has_old_workers
from tidegate._server.time_sharing import in_steps

MAX_CHAINED_RUNS_PER_MINUTE = 15_000
MAX_COPIED_INPUT_BYTES = 64 * 1024

_c = workflows.c
_LISTENING = (
    select(*_c["id", "on_limit", "event_types", "project_id", "tenant_id", "env"])
    .where(_c.tenant_id.in_(bindparam("tenants", expanding=True)), _c.event_types.is_not(None))
    .where(_c.active)
    .order_by(_c.position)
)


class _Trigger(NamedTuple):
    """Pairs an event with the id and `on_limit` of each workflow that listens for it."""

    event: Event
    listeners: list[tuple[str, str]]


def _is_worth_sharing(trigger: _Trigger) -> bool:
    size = len(trigger.event.body)
    return size > SMALL_INPUT_BYTES and size * (len(trigger.listeners) - 1) > MAX_COPIED_INPUT_BYTES


class EventTriggers:
    """Starts the runs that events trigger, in the events' own transaction and in short steps."""

    def __init__(self, starter: RunStarter, clock: Clock) -> None:
        self._starter = starter
        self._clock = clock

    async def start_listeners(
        self, connection: AsyncConnection, _workspace_id: str, new: Sequence[Event]
    ) -> None:
        """Starts a run of each workflow that listens for one of the new events.

        It is a ledger hook. It may append events, so it comes after the hooks that keep order.
        """
        for queue_id, triggers in (await _triggers_by_queue(connection, new)).items():
            kept, cut = await self._end_chains(connection, queue_id, triggers)
            unrecorded = await self._start(connection, queue_id, kept)
            if (cut or unrecorded) and (queue := await lock_queue(connection, queue_id)):
                now = self._clock()
                await count_refusals(connection, queue, now, cut=cut, unrecorded=unrecorded)

    async def _end_chains(
        self, connection: AsyncConnection, queue_id: str, triggers: list[_Trigger]
    ) -> tuple[list[_Trigger], int]:
        """Returns the triggers without the runs that would make a chain too deep or too wide.

        It also returns how many runs it cut.
        """
        if all(event.type != FAILURE_TYPE for event, _ in triggers):
            return triggers, 0
        minute, q = self._clock() // MINUTE_MS * MINUTE_MS, run_queues.c
        so_far = select(q.chain_starts).where(q.id == queue_id, q.chain_minute_ms == minute)
        started = await connection.scalar(so_far) or 0
        kept, cut = [], 0
        for event, listeners in triggers:
            if event.type == FAILURE_TYPE:
                room = MAX_CHAINED_RUNS_PER_MINUTE - started if may_start_runs(event) else 0
                cut += len(listeners[room:])
                listeners = listeners[:room]
                started += len(listeners)
            kept.append(_Trigger(event, listeners))
        counted = run_queues.update().where(q.id == queue_id)
        await connection.execute(counted.values(chain_minute_ms=minute, chain_starts=started))
        return kept, cut

    async def _start(
        self, connection: AsyncConnection, queue_id: str, triggers: list[_Trigger]
    ) -> int:
        """Asks for the runs, and returns how many it only counted as refused.

        Once a run is refused without a record, the runs like it that follow would be too. They are
        not built, so the work is bounded by what the tenant may store, however wide the fan-out.
        """
        refused: set[tuple[str, bool]] = set()  # By `on_limit`, and whether the input is large.
        unrecorded = 0
        # A node of release 0.1 would call the target of a shared input with an empty body.
        may_share = any(map(_is_worth_sharing, triggers)) and not await has_old_workers(connection)

        def requests() -> Iterator[RunRequest]:
            nonlocal unrecorded
            for trigger in triggers:
                event, listeners = trigger
                is_large = len(event.body) > SMALL_INPUT_BYTES
                shared = SharedInput() if may_share and _is_worth_sharing(trigger) else None
                for workflow_id, on_limit in listeners:
                    if (on_limit, is_large) in refused:
                        unrecorded += 1
                        continue
                    yield RunRequest(
                        workflow_id=workflow_id,
                        queue_id=queue_id,
                        source="event",
                        input=Input(event.body),
                        shared_input=shared,
                        event_type=event.type,
                    )

        async for step in in_steps(requests()):
            await self._starter.start_in_transaction(connection, step)
            if all(request.error for request in step):  # The tenant is disabled.
                return 0
            refused.update(
                (request.workflow.on_limit, len(request.input.body) > SMALL_INPUT_BYTES)
                for request in step
                if not (request.error or request.stage or request.is_recorded)
            )
        return unrecorded


async def _triggers_by_queue(
    connection: AsyncConnection, new: Sequence[Event]
) -> dict[str, list[_Trigger]]:
    if not (tenants := {event.tenant_id for event in new if event.tenant_id}):
        return {}
    types = {event.type for event in new}
    listening: defaultdict[tuple[str | None, ...], list[tuple[str, str]]] = defaultdict(list)
    async for rows in in_steps(await connection.execute(_LISTENING, {"tenants": list(tenants)})):
        for workflow_id, on_limit, event_types, *owners in rows:
            for event_type in types.intersection(event_types):
                listening[*owners, event_type].append((workflow_id, on_limit))
    triggers: defaultdict[str, list[_Trigger]] = defaultdict(list)
    for event in new:
        listeners = listening.get((event.project_id, event.tenant_id, event.env, event.type))
        if listeners and event.tenant_id:
            triggers[queue_id_of(event.tenant_id, event.env)].append(_Trigger(event, listeners))
    return triggers
