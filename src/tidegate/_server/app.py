"""The only wiring: it builds each part and hands it what it needs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI

from tidegate._counters.clock import REAL_TIME, Timekeeper
from tidegate._counters.failover import COOLDOWN_SECONDS
from tidegate._counters.memory import MemoryStore
from tidegate._counters.opening import open_store
from tidegate._server.console.nearest import Nearest
from tidegate._server.console.services import Services
from tidegate._server.console.sessions import Sessions
from tidegate._server.console.site import install_console
from tidegate._server.counter_file import CounterFile
from tidegate._server.db.database import Database
from tidegate._server.features.audit.routes import audit_routes
from tidegate._server.features.audit.service import Audit
from tidegate._server.features.changes.service import Changes
from tidegate._server.features.events.control_events import report_changes
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.events.routes import ledger_routes, publish_routes
from tidegate._server.features.events.service import Events
from tidegate._server.features.events.usage_denials import report_denied_usage
from tidegate._server.features.feed.routes import feed_routes
from tidegate._server.features.feed.service import Feed
from tidegate._server.features.feed.waiting import FeedWaiters
from tidegate._server.features.inspection.routes import guard_routes
from tidegate._server.features.keys.routes import key_routes
from tidegate._server.features.keys.rules import refuse_unfit_keys
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.limits.routes import limits_routes
from tidegate._server.features.policies.routes import policy_routes
from tidegate._server.features.policies.service import Policies
from tidegate._server.features.tenants.clients import Clients
from tidegate._server.features.tenants.routes import tenant_routes
from tidegate._server.features.tenants.service import Tenants, refuse_unfit_tenants
from tidegate._server.features.usage.ingest import PRUNE_SECONDS, Ingest
from tidegate._server.features.usage.recorder import FLUSH_SECONDS, UsageRecorder
from tidegate._server.features.usage.routes import ingest_routes, usage_routes
from tidegate._server.features.usage.service import Usage
from tidegate._server.features.webhooks import retention
from tidegate._server.features.webhooks.backlog import Backlog
from tidegate._server.features.webhooks.courier import Courier
from tidegate._server.features.webhooks.fan_out import fan_out
from tidegate._server.features.webhooks.gauges import webhook_gauges
from tidegate._server.features.webhooks.routes import delivery_routes, webhook_routes
from tidegate._server.features.webhooks.service import Webhooks, delete_owned_webhooks
from tidegate._server.features.workflows.gauges import run_gauges
from tidegate._server.features.workflows.parts import WorkflowParts
from tidegate._server.features.workflows.removal import delete_owned_workflows
from tidegate._server.features.workflows.routes import run_routes, workflow_routes
from tidegate._server.features.workflows.run_urls import RunUrls, run_url_routes
from tidegate._server.features.workflows.triggers import start_for_events
from tidegate._server.features.workspaces.projects import Projects
from tidegate._server.features.workspaces.routes import project_routes, secret_key_routes
from tidegate._server.features.workspaces.secret_keys import SecretKeys
from tidegate._server.features.workspaces.service import find_secret_key
from tidegate._server.health import health_routes
from tidegate._server.hot.checks import BatchLane, CheckLane
from tidegate._server.hot.forward_auth import ForwardAuth
from tidegate._server.hot.key_cache import POLL_SECONDS, KeyCache
from tidegate._server.hot.lanes import Lane, Lanes
from tidegate._server.hot.routes import check_routes
from tidegate._server.hot.verify import VerifyLane, verify_routes
from tidegate._server.idle_probe import IdleProbe
from tidegate._server.metrics.observed import ObservedStore
from tidegate._server.metrics.routes import metrics_routes
from tidegate._server.metrics.workers import SHARE_SECONDS, Workers
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.settings import Settings
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.background import repeating
from tidegate._server.web.errors import install_error_handlers
from tidegate._server.web.openapi import install_docs
from tidegate._server.web.secret_keys import SecretKeyCache
from tidegate._server.web.shutdown import Shutdown


class _Parts:
    """What one worker is made of, lowest first. Nothing runs before `_running`."""

    def __init__(self, settings: Settings, time: Timekeeper) -> None:
        self.settings = settings
        self.clock = clock = time.now_ms
        self.database = database = Database(settings.database)

        # Counters.
        url, timeout = settings.redis_url or "memory://", settings.store_timeout_ms / 1000
        self.counters = counters = open_store(url, settings.on_failure, timeout, time)
        self.counter_file = (
            CounterFile(counters, settings.data_dir) if isinstance(counters, MemoryStore) else None
        )
        self.store = store = ObservedStore(counters)
        self.workers = Workers(store)

        # Secret keys.
        self.secret_key_cache = SecretKeyCache(
            partial(find_secret_key, database), settings.hot_auth_cache_ms / 1000, time.monotonic
        )
        self.authenticator = Authenticator(self.secret_key_cache, settings.trusted_proxies, clock)

        # The control plane, and those who follow its feed.
        self.changes = changes = Changes(database, clock)
        self.audit = Audit(database)
        self.secret_keys = SecretKeys(changes, self.secret_key_cache.forget)
        self.projects = Projects(changes)
        self.policies = Policies(changes)
        self.tenants = Tenants(changes)
        self.clients = Clients(changes)
        self.keys = Keys(changes)
        self.feed = Feed(database)
        self.feed_waiters = FeedWaiters(self.feed)
        self.key_cache = KeyCache(self.feed, time.monotonic)

        # Usage.
        self.ingest = Ingest(database, clock)
        self.recorder = UsageRecorder(self.ingest)
        self.usage = Usage(database, self.recorder, clock)
        self.nearest = Nearest(database, counters, clock)

        # Events, and the calls that follow from them.
        self.ledger = ledger = Ledger(clock)
        self.events = Events(database, ledger)
        self.sender = sender = Sender(settings.outbound_allow, time)
        self.wakeups = wakeups = Wakeups(database)
        self.webhooks = Webhooks(changes, sender, wakeups)
        self.backlog = Backlog(changes, wakeups)
        self.courier = Courier(database, ledger, sender, wakeups, settings, time)
        self.flows = WorkflowParts(changes, ledger, store, sender, wakeups, settings, time)

        # Traffic.
        self.checks = CheckLane(store)
        self.batches = BatchLane(store)
        tally, proxies = self.recorder.tally, settings.trusted_proxies
        self.verify = VerifyLane(self.key_cache, store, tally, clock)
        self.forward_auth = ForwardAuth(
            self.authenticator, self.key_cache, store, tally, proxies, clock
        )
        self.run_urls = RunUrls(database, self.key_cache, clock)


def _add_hooks(parts: _Parts) -> None:
    """Where a higher feature reacts to a lower one. Hooks run in the order that they are added."""
    changes, ledger = parts.changes, parts.ledger
    changes.listeners += [parts.key_cache.notice, parts.feed_waiters.notice]

    changes.on("policy.updated", refuse_unfit_tenants)
    for action in ("policy.updated", "tenant.updated"):
        changes.on(action, refuse_unfit_keys)
    report_changes(changes, ledger)
    for action in ("policy.updated", "tenant.updated"):
        changes.on(action, parts.flows.workflows.reconsider_waiting)
    for action in ("project.deleted", "tenant.deleted"):
        changes.on(action, delete_owned_webhooks)
        changes.on(action, delete_owned_workflows)

    parts.ingest.hooks.append(partial(report_denied_usage, ledger))
    ledger.hooks.append(partial(fan_out, parts.wakeups, parts.clock))
    ledger.hooks.append(partial(start_for_events, parts.flows.starter))


@asynccontextmanager
async def _running(parts: _Parts) -> AsyncIterator[dict[str, Any]]:
    """The lifespan. Parts stop in reverse order, so each outlasts those that use it."""
    async with AsyncExitStack() as stack:
        start, at_stop = stack.enter_async_context, stack.push_async_callback
        await start(parts.database)
        at_stop(parts.store.aclose)
        at_stop(parts.workers.share)
        if parts.counter_file is not None:
            await start(parts.counter_file.kept_saved())
        await asyncio.to_thread(parts.store.probe)
        await start(repeating(parts.workers.share, SHARE_SECONDS))
        for part in (parts.nearest, parts.key_cache, parts.recorder, parts.events):
            at_stop(part.aclose)
        await start(parts.sender)
        for work, seconds in (
            (IdleProbe(parts.store).look, COOLDOWN_SECONDS),
            (parts.key_cache.poll, POLL_SECONDS),
            (parts.feed_waiters.poll, POLL_SECONDS),
            (parts.recorder.flush, FLUSH_SECONDS),
            (parts.ingest.prune, PRUNE_SECONDS),
            (partial(retention.prune, parts.database, parts.clock), retention.PRUNE_SECONDS),
        ):
            await start(repeating(work, seconds))
        await start(parts.wakeups.listening())
        await start(parts.courier.running())
        await start(parts.flows.running())

        lanes: list[Lane] = [parts.checks, parts.batches, parts.verify]
        by_path = {lane.path.encode(): lane for lane in lanes}
        yield {"lanes": Lanes(by_path, parts.secret_key_cache), "shutdown": Shutdown()}


def _routers(parts: _Parts) -> list[APIRouter]:
    """In the order that they are matched."""
    settings, flows = parts.settings, parts.flows
    gauges = [partial(read, parts.database, parts.clock) for read in (webhook_gauges, run_gauges)]
    return [
        check_routes(parts.checks, parts.batches),
        run_url_routes(parts.run_urls, flows.starter, flows.sync_runs),
        secret_key_routes(parts.secret_keys),
        project_routes(parts.projects),
        policy_routes(parts.policies),
        limits_routes(parts.policies, settings),
        tenant_routes(parts.tenants, parts.clients),
        verify_routes(parts.verify),
        key_routes(parts.keys),
        audit_routes(parts.audit),
        feed_routes(parts.feed, parts.feed_waiters),
        ingest_routes(parts.ingest),
        usage_routes(parts.usage),
        publish_routes(parts.events),
        ledger_routes(parts.events),
        webhook_routes(parts.webhooks),
        delivery_routes(parts.backlog),
        workflow_routes(flows.workflows),
        run_routes(flows.runs, flows.starter),
        guard_routes(settings.clamd_url),
        health_routes(parts.database, parts.store, parts.authenticator),
        metrics_routes(settings.metrics_token, parts.workers, gauges),
    ]


def _console_services(parts: _Parts) -> Services:
    return Services(
        settings=parts.settings,
        clock=parts.clock,
        database=parts.database,
        store=parts.counters,  # Not the observed one, so that its peeks are not in the metrics.
        sessions=Sessions(parts.database, parts.clock),
        nearest=parts.nearest,
        audit=parts.audit,
        projects=parts.projects,
        policies=parts.policies,
        tenants=parts.tenants,
        clients=parts.clients,
        keys=parts.keys,
        usage=parts.usage,
        webhooks=parts.webhooks,
        backlog=parts.backlog,
        workflows=parts.flows.workflows,
        runs=parts.flows.runs,
        starter=parts.flows.starter,
    )


def create_app(settings: Settings, time: Timekeeper = REAL_TIME) -> FastAPI:
    """The application, for a database that is already migrated."""
    parts = _Parts(settings, time)
    _add_hooks(parts)
    app = FastAPI(
        title="Tidegate",
        summary="The limits layer for multi-tenant APIs.",
        version=version("tidegate"),
        lifespan=lambda _: _running(parts),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.authenticator = parts.authenticator
    app.state.database = parts.database
    app.state.changes = parts.changes
    app.state.courier = parts.courier
    app.state.workflows = parts.flows
    install_error_handlers(app)
    app.router.routes += parts.forward_auth.routes()
    # include_router would build each route a second time, stalling the first requests.
    app.router.routes += [route for router in _routers(parts) for route in router.routes]
    install_console(app, _console_services(parts))
    install_docs(app)
    return app
