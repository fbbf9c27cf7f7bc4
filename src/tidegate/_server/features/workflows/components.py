"""Builds this feature's components, for app.py to hook, run and serve."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from tidegate._core.bounds import MB
from tidegate._counters.clock import Timekeeper
from tidegate._counters.store import Store
from tidegate._server.features.changes.service import Changes
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.workflows.admission import Admission
from tidegate._server.features.workflows.budgets import Budgets
from tidegate._server.features.workflows.cron import SCHEDULE_POLL_SECONDS, CronScheduler
from tidegate._server.features.workflows.dispatcher import Dispatcher
from tidegate._server.features.workflows.history import Runs
from tidegate._server.features.workflows.inputs import Inputs
from tidegate._server.features.workflows.queues import Queues
from tidegate._server.features.workflows.refusals import RefusalRecorder
from tidegate._server.features.workflows.removal import RUN_PRUNE_SECONDS, prune_runs
from tidegate._server.features.workflows.run_scheduler import RunScheduler
from tidegate._server.features.workflows.service import Workflows
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.sync_runs import SyncRuns
from tidegate._server.features.workflows.triggers import EventTriggers
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.settings import Settings
from tidegate._server.web.background import repeating


class WorkflowComponents:
    """Holds the feature's services and background work.

    `service` manages workflows, `runs` reads runs, and `starter` starts and retries them.
    """

    def __init__(
        self,
        changes: Changes,
        ledger: Ledger,
        store: Store,
        sender: Sender,
        wakeups: Wakeups,
        settings: Settings,
        time: Timekeeper,
    ) -> None:
        database, clock, seconds = changes.database, time.now_ms, settings.run_timeout_seconds
        queues, budgets = Queues(wakeups, clock), Budgets(store, clock)
        self.inputs = inputs = Inputs(settings.tenant_storage_mb * MB)
        admission = Admission(queues, budgets, inputs, seconds)
        scheduler = RunScheduler(database, queues, budgets, ledger)
        self.service = Workflows(changes, queues, sender, settings.public_url)
        self.runs = Runs(database)
        self.starter = RunStarter(database, admission, RefusalRecorder(queues, inputs, ledger))
        self.triggers = EventTriggers(self.starter, clock)
        self.sync_runs = SyncRuns(database, self.starter, ledger, sender, seconds, clock)
        self.cron = CronScheduler(database, self.starter, clock)
        self.dispatcher = Dispatcher(database, queues, scheduler, sender, wakeups, settings, time)
        self.prune = partial(prune_runs, database, clock)

    @asynccontextmanager
    async def accepting(self) -> AsyncIterator[None]:
        """Lets the runs that are being written finish when the block ends."""
        async with aclosing(self.starter), aclosing(self.sync_runs):
            yield

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Does the background work: async runs, schedules and retention."""
        async with (
            self.dispatcher.running(),
            repeating(self.cron.start_due, SCHEDULE_POLL_SECONDS),
            repeating(self.sync_runs.fail_lost, RUN_PRUNE_SECONDS),
            repeating(self.prune, RUN_PRUNE_SECONDS),
        ):
            yield
