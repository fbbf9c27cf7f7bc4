"""Builds the application.

This is the only wiring: it creates each component and passes it what it depends on.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._counters.clock import REAL_TIME, Timekeeper
from tidegate._counters.failover import COOLDOWN_SECONDS, Failover
from tidegate._counters.memory import MAX_SHARED_COUNTERS, SharedMemoryStore
from tidegate._counters.opening import open_store
from tidegate._counters.store import Store
from tidegate._server.console.ranking import TenantRanking
from tidegate._server.console.services import Services
from tidegate._server.console.sessions import Sessions
from tidegate._server.console.site import install_console
from tidegate._server.counter_file import CounterFile
from tidegate._server.counter_room import CounterRoom
from tidegate._server.db.database import Database
from tidegate._server.features.audit.routes import audit_routes
from tidegate._server.features.audit.service import Audit
from tidegate._server.features.changes.service import Changes
from tidegate._server.features.events.control_events import report_changes
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.events.limit_notices import report_denied_usage
from tidegate._server.features.events.routes import ledger_routes, publish_routes
from tidegate._server.features.events.service import Events
from tidegate._server.features.feed.followers import STORE_FOLLOWERS_SECONDS, OldFollowers
from tidegate._server.features.feed.pages import SharedPages
from tidegate._server.features.feed.routes import feed_routes
from tidegate._server.features.feed.service import Feed
from tidegate._server.features.feed.waiters import FeedWaiters
from tidegate._server.features.inspection.routes import guard_routes
from tidegate._server.features.keys.importing import KeyImports
from tidegate._server.features.keys.last_use import LAST_USE_SECONDS, LastUse
from tidegate._server.features.keys.resets import Resets
from tidegate._server.features.keys.routes import key_routes, reset_routes
from tidegate._server.features.keys.rules import refuse_incompatible_keys
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.limits.routes import limits_routes
from tidegate._server.features.policies.routes import policy_routes
from tidegate._server.features.policies.service import Policies
from tidegate._server.features.quotas.bookkeeper import TICK_SECONDS
from tidegate._server.features.quotas.components import QuotaComponents
from tidegate._server.features.quotas.routes import quota_routes
from tidegate._server.features.quotas.upkeep import REVIEW_SECONDS
from tidegate._server.features.storage.service import RECOUNT_SECONDS, recount_storage
from tidegate._server.features.tenants.clients import Clients
from tidegate._server.features.tenants.routes import tenant_routes
from tidegate._server.features.tenants.service import Tenants, refuse_incompatible_tenants
from tidegate._server.features.usage.ingest import PRUNE_SECONDS, Ingest
from tidegate._server.features.usage.recorder import FLUSH_SECONDS, UsageRecorder
from tidegate._server.features.usage.routes import ingest_routes, usage_routes
from tidegate._server.features.usage.service import Usage
from tidegate._server.features.webhooks import retention
from tidegate._server.features.webhooks.backlog import Backlog
from tidegate._server.features.webhooks.delivery import DeliveryWorker
from tidegate._server.features.webhooks.fan_out import fan_out, undelivered_bound
from tidegate._server.features.webhooks.gauges import webhook_gauges
from tidegate._server.features.webhooks.routes import delivery_routes, webhook_routes
from tidegate._server.features.webhooks.service import Webhooks, delete_owned_webhooks
from tidegate._server.features.webhooks.tables import TOPIC as WEBHOOKS_TOPIC
from tidegate._server.features.workflows.components import WorkflowComponents
from tidegate._server.features.workflows.gauges import run_gauges
from tidegate._server.features.workflows.queues import TOPIC as RUNS_TOPIC
from tidegate._server.features.workflows.removal import delete_owned_workflows
from tidegate._server.features.workflows.routes import run_routes, workflow_routes
from tidegate._server.features.workflows.run_urls import RunUrls, run_url_routes
from tidegate._server.features.workspaces.projects import Projects
from tidegate._server.features.workspaces.routes import project_routes, secret_key_routes
from tidegate._server.features.workspaces.secret_keys import SecretKeys
from tidegate._server.features.workspaces.service import find_secret_keys
from tidegate._server.health import IdleProbe, health_routes
from tidegate._server.hot.authorize.deciding import Authorizer
from tidegate._server.hot.authorize.routes import authorize_routes, with_authorize
from tidegate._server.hot.check_queue import CheckQueue
from tidegate._server.hot.check_routes import check_routes
from tidegate._server.hot.checks import check_lanes
from tidegate._server.hot.forward_auth import ForwardAuth
from tidegate._server.hot.key_cache import POLL_SECONDS, KeyCache
from tidegate._server.hot.lanes import Lane, Lanes
from tidegate._server.hot.verify import VerifyLane, verify_routes
from tidegate._server.metrics.load import Load, LoadMonitor
from tidegate._server.metrics.observed import ObservedStore, Observer
from tidegate._server.metrics.routes import metrics_routes
from tidegate._server.metrics.workers import SHARE_SECONDS, Workers
from tidegate._server.open_files import max_connections
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.wakeups import PASS_ON_SECONDS, Wakeups
from tidegate._server.portal.admission import Admission
from tidegate._server.portal.api import portal_link_routes
from tidegate._server.portal.links import Links
from tidegate._server.portal.routing import Portal
from tidegate._server.portal.site import install_portal
from tidegate._server.settings import Settings
from tidegate._server.time_sharing import TrafficFirst
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.background import repeating
from tidegate._server.web.bodies import RequestMemory
from tidegate._server.web.errors import install_error_handlers
from tidegate._server.web.interruptions import Shutdown
from tidegate._server.web.openapi import install_docs
from tidegate._server.web.secret_keys import SecretKeyCache

_TRAFFIC_PATHS = (
    "/v1/ratelimit/",
    "/v1/keys/verify",
    "/v1/authorize",
    "/v1/forward-auth",
    "/health/",
    "/metrics",
)
"""Requests whose path starts with one of these wait for no other request."""


class _Components:
    """Holds the components of one worker process, lowest layer first.

    Creating them starts nothing. `_running` starts them.
    """

    def __init__(self, settings: Settings, time: Timekeeper) -> None:
        self.settings = settings
        self.clock = clock = time.now_ms
        self.database = database = Database(settings.database)

        # Counters.
        self.load = load = Load()
        self.monitor = LoadMonitor(load, time.monotonic)
        failover, timeout = Failover(settings.on_failure, time), settings.store_timeout_ms / 1000
        failover.holds_slots = False
        self.counter_file: CounterFile | None = None
        if settings.redis_url:
            counters = open_store(settings.redis_url, settings.on_failure, timeout, time)
            counters.failover.holds_slots = False
        else:
            counters = memory = SharedMemoryStore(failover, MAX_SHARED_COUNTERS, clock)
            self.counter_file = CounterFile(memory, settings.data_dir)
        self.counters: Store = counters
        self.room = CounterRoom(counters)

        # Secret keys.
        self.secret_key_cache = SecretKeyCache(
            partial(find_secret_keys, database), settings.hot_auth_cache_ms / 1000, time.monotonic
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
        self.key_imports = KeyImports(changes)
        self.resets = Resets(changes, counters, self.room.counters_of)
        self.last_use = LastUse(database, clock)
        self.portal_links = Links(changes, settings.portal_url or settings.public_url)
        self.feed = Feed(database)
        self.feed_pages = SharedPages(self.feed, time.monotonic)
        self.feed_waiters = FeedWaiters(self.feed)
        self.old_followers = OldFollowers(database, clock)
        self.key_cache = KeyCache(self.feed, time.monotonic)

        # Quotas, whose books follow each result that the store gives to traffic.
        self.ledger = ledger = Ledger(clock)
        self.quotas = QuotaComponents(changes, ledger, counters)
        observer = Observer(counters.health, load, clock, self.quotas.bookkeeper.note)
        if settings.redis_url:
            store: Store = CheckQueue(counters, failover, timeout, load, observer)
        else:  # Memory answers at once, and so needs no queue.
            store = ObservedStore(counters, observer)
        self.store = store
        self.workers = Workers(observer)

        # Usage.
        self.ingest = Ingest(database, clock)
        self.recorder = UsageRecorder(self.ingest)
        self.usage = Usage(database, self.recorder, clock)
        self.ranking = TenantRanking(database, counters, clock)

        # Events, and the calls that follow from them.
        self.undelivered = undelivered_bound(settings.tenant_storage_mb * MB)
        self.events = Events(database, ledger, self.undelivered)
        self.sender = sender = Sender(settings.outbound_allow, time)
        self.wakeups = wakeups = Wakeups(database)
        self.webhooks = Webhooks(changes, sender, wakeups)
        self.backlog = Backlog(changes, wakeups)
        self.delivery_worker = DeliveryWorker(database, ledger, sender, wakeups, settings, time)
        self.workflows = WorkflowComponents(changes, ledger, store, sender, wakeups, settings, time)
        bounds = [self.undelivered, self.workflows.inputs.accepted, self.workflows.inputs.refused]
        self.recount_storage = partial(recount_storage, database, bounds)

        # Traffic.
        tally, proxies = self.recorder.tally, settings.trusted_proxies
        authorizer = Authorizer(self.key_cache, store, tally, clock)
        self.checks = with_authorize(check_lanes(store, load), authorizer)
        self.verify = VerifyLane(self.key_cache, store, tally, clock)
        self.forward_auth = ForwardAuth(
            self.authenticator, self.key_cache, store, tally, proxies, clock
        )
        self.request_memory = RequestMemory()
        self.run_urls = RunUrls(database, self.key_cache, self.last_use, self.request_memory, clock)


def _add_hooks(components: _Components) -> None:
    """Lets higher features react to lower ones. Hooks run in the order that they are added."""
    changes, ledger = components.changes, components.ledger
    changes.listeners += [components.key_cache.notice, components.feed_waiters.notice]

    changes.on("policy.updated", refuse_incompatible_tenants)
    for action in ("policy.updated", "tenant.updated"):
        changes.on(action, refuse_incompatible_keys)
    books = components.quotas.upkeep  # Its rows are locked before the ledger is.
    for action in ("tenant.updated", "tenant.reset", "credits.granted"):
        changes.on(action, books.follow_change)
    changes.on("tenant.deleted", books.keep_statements)
    components.ingest.batch_hooks.append(books.count_ingested)
    report_changes(changes, ledger)
    for action in ("policy.updated", "tenant.updated", "tenant.reset"):
        changes.on(action, components.workflows.service.recheck_deferred)
    for action in ("project.deleted", "tenant.deleted"):
        changes.on(action, delete_owned_webhooks)
        changes.on(action, delete_owned_workflows)

    changes.on("project.deleted", components.room.free_project)
    components.ingest.hooks.append(components.last_use.note_usage)
    components.ingest.hooks.append(partial(report_denied_usage, ledger))
    ledger.hooks.append(
        partial(fan_out, components.wakeups, components.undelivered, components.clock)
    )
    ledger.hooks.append(components.workflows.triggers.start_listeners)


@asynccontextmanager
async def _running(components: _Components) -> AsyncIterator[dict[str, Any]]:
    """Starts the components for the application's lifespan.

    They stop in reverse order, so each outlasts those that use it.
    """
    async with AsyncExitStack() as stack:
        start, at_stop = stack.enter_async_context, stack.push_async_callback
        await start(components.database)
        stack.enter_context(components.monitor)
        at_stop(components.store.aclose)
        at_stop(components.workers.share)
        if components.counter_file is not None:
            await start(components.counter_file.autosave())
        await asyncio.to_thread(components.store.probe)
        await start(repeating(components.workers.share, SHARE_SECONDS))
        for component in (
            components.room,
            components.ranking,
            components.key_cache,
            components.feed_pages,
            components.last_use,
            components.quotas.bookkeeper,
            components.recorder,
            components.events,
        ):
            at_stop(component.aclose)
        await start(components.sender)
        for work, seconds in (
            (IdleProbe(components.store).poll, COOLDOWN_SECONDS),
            (components.secret_key_cache.refresh, components.secret_key_cache.refresh_seconds),
            (components.key_cache.poll, POLL_SECONDS),
            (components.feed_waiters.poll, POLL_SECONDS),
            (components.old_followers.store, STORE_FOLLOWERS_SECONDS),
            (components.recorder.flush, FLUSH_SECONDS),
            (components.quotas.bookkeeper.tick, TICK_SECONDS),
            (components.last_use.flush, LAST_USE_SECONDS),
        ):
            await start(repeating(work, seconds))
        await start(components.workflows.accepting())
        for work_in_background in _background_work(components):
            await start(work_in_background)

        lanes: list[Lane] = [*components.checks.values(), components.verify]
        by_path = {lane.path.encode(): lane for lane in lanes}
        if components.settings.role == "background":
            by_path = {}
        yield {
            "lanes": Lanes(by_path, components.secret_key_cache),
            "shutdown": Shutdown(),
            "load": components.load,
            "unsent_replies": [],
            "max_connections": max_connections(),
        }


def _background_work(components: _Components) -> Iterator[AbstractAsyncContextManager[None]]:
    """Yields the work that any one node may do for all, or else what tells other nodes of it."""
    if components.settings.role == "traffic":
        for topic in (WEBHOOKS_TOPIC, RUNS_TOPIC):
            yield repeating(partial(components.wakeups.pass_on, topic), PASS_ON_SECONDS)
        return
    prune_events = partial(retention.prune, components.database, components.clock)
    yield repeating(components.ingest.prune, PRUNE_SECONDS)
    yield repeating(components.quotas.upkeep.prune, PRUNE_SECONDS)
    yield repeating(components.quotas.upkeep.review_ended, REVIEW_SECONDS)
    yield repeating(prune_events, retention.PRUNE_SECONDS)
    yield repeating(components.recount_storage, RECOUNT_SECONDS)
    yield components.wakeups.listening()
    yield components.delivery_worker.running()
    yield components.workflows.running()


def _routers(components: _Components) -> list[APIRouter]:
    """Returns the API's routers, in the order that they are matched."""
    settings, workflows = components.settings, components.workflows
    return [
        check_routes(components.checks),
        *authorize_routes(components.checks),
        run_url_routes(components.run_urls, workflows.starter, workflows.sync_runs),
        secret_key_routes(components.secret_keys),
        project_routes(components.projects),
        policy_routes(components.policies),
        limits_routes(components.policies, settings),
        tenant_routes(components.tenants, components.clients),
        verify_routes(components.verify),
        portal_link_routes(components.portal_links),
        key_routes(components.keys, components.key_imports),
        reset_routes(components.resets),
        audit_routes(components.audit),
        feed_routes(components.feed_pages, components.feed_waiters, components.old_followers),
        ingest_routes(components.ingest),
        usage_routes(components.usage),
        quota_routes(components.quotas),
        publish_routes(components.events),
        ledger_routes(components.events),
        webhook_routes(components.webhooks),
        delivery_routes(components.backlog),
        workflow_routes(workflows.service),
        run_routes(workflows.runs, workflows.starter),
        guard_routes(settings.clamd_url),
    ]


def _operations_routers(components: _Components) -> list[APIRouter]:
    """Returns the routers that a node has in every role."""
    settings = components.settings
    gauges = [
        partial(read, components.database, components.clock)
        for read in (webhook_gauges, run_gauges)
    ]
    return [
        health_routes(
            components.database, components.store, components.authenticator, components.monitor
        ),
        metrics_routes(
            settings.metrics_token, components.workers, components.room.fullness, gauges
        ),
    ]


def _page_services(components: _Components) -> Services:
    return Services(
        settings=components.settings,
        clock=components.clock,
        database=components.database,
        store=components.counters,  # Not the observed store, to keep peeks out of the metrics.
        sessions=Sessions(components.database, components.clock),
        ranking=components.ranking,
        audit=components.audit,
        secret_keys=components.secret_keys,
        projects=components.projects,
        policies=components.policies,
        old_followers=components.old_followers,
        tenants=components.tenants,
        clients=components.clients,
        keys=components.keys,
        resets=components.resets,
        usage=components.usage,
        quotas=components.quotas,
        webhooks=components.webhooks,
        backlog=components.backlog,
        workflows=components.workflows.service,
        runs=components.workflows.runs,
        starter=components.workflows.starter,
    )


def _add_routers(app: FastAPI, routers: list[APIRouter]) -> None:
    # include_router would build each route a second time, stalling the first requests.
    app.router.routes += [route for router in routers for route in router.routes]


async def _refuse_in_background_role(*_: object) -> None:
    # A 503, so that a client that reaches this node by mistake tries again.
    message = "This node only does background work. Send requests to one whose role is traffic."
    raise TidegateError("SERVER_BUSY", message)


def create_app(settings: Settings, time: Timekeeper = REAL_TIME) -> FastAPI:
    """Creates the application. The database must already be migrated."""
    components = _Components(settings, time)
    _add_hooks(components)
    app = FastAPI(
        title="Tidegate",
        summary="The limits layer for multi-tenant APIs.",
        version=version("tidegate"),
        lifespan=lambda _: _running(components),
        openapi_url=None,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.authenticator = components.authenticator
    app.state.request_memory = components.request_memory
    app.state.database = components.database
    app.state.changes = components.changes
    app.state.delivery_worker = components.delivery_worker
    app.state.recount_storage = components.recount_storage
    app.state.quotas = components.quotas
    app.state.workflows = components.workflows
    install_error_handlers(app)
    app.add_middleware(TrafficFirst, _TRAFFIC_PATHS)
    operations = _operations_routers(components)
    if settings.role == "background":
        _add_routers(app, operations)
        app.router.default = _refuse_in_background_role
        return app
    app.router.routes += components.forward_auth.routes()
    _add_routers(app, [*_routers(components), *operations])
    services = _page_services(components)
    install_portal(app, Portal(services, components.portal_links, Admission(components.clock)))
    if settings.console:
        install_console(app, services)
    install_docs(app)
    return app
