"""What each limit constant means. Values are never repeated here: they are read by name.

A test fails when a public numeric constant anywhere in the package is not accounted for.
"""

from types import ModuleType

from tidegate._core import (
    api_keys,
    bounds,
    errors,
    events,
    feed,
    key_hashes,
    lists,
    permissions,
    quotas,
    rates,
    reservations,
    usage,
)
from tidegate._core.algorithms import concurrent
from tidegate._core.policy import (
    address_rules,
    files,
    layers,
    policy,
    requirements,
    templates,
    warnings,
)
from tidegate._counters import failover, memory
from tidegate._counters.redis import batch
from tidegate._server import counter_file, open_files, time_sharing
from tidegate._server.console import bounds as console
from tidegate._server.db import engines
from tidegate._server.features.changes import service as changes
from tidegate._server.features.events import limit_notices
from tidegate._server.features.events import service as ledger
from tidegate._server.features.feed import followers
from tidegate._server.features.feed import pages as feed_pages
from tidegate._server.features.feed import service as feed_reading
from tidegate._server.features.keys import last_use
from tidegate._server.features.keys import shapes as keys
from tidegate._server.features.quotas import bookkeeper, statements, upkeep
from tidegate._server.features.quotas import shapes as grants
from tidegate._server.features.storage import service as storage
from tidegate._server.features.tenants import clients
from tidegate._server.features.usage import ingest, recorder
from tidegate._server.features.usage import shapes as usage_queries
from tidegate._server.features.webhooks import delivery, retention
from tidegate._server.features.webhooks import shapes as webhook_fields
from tidegate._server.features.workflows import (
    admission,
    calls,
    cron,
    dispatcher,
    history,
    inputs,
    refusals,
    removal,
    run_request,
    run_urls,
    schedules,
    sync_runs,
    triggers,
)
from tidegate._server.features.workflows import service as workflows
from tidegate._server.hot import cached_project, check_queue, digest_filter, key_cache
from tidegate._server.hot import shapes as check_shapes
from tidegate._server.hot.authorize import answers as authorize_answers
from tidegate._server.hot.authorize import shapes as authorize
from tidegate._server.metrics import load, workers
from tidegate._server.outbound import guard, retries, signing, wakeups, worker
from tidegate._server.portal import bounds as portal
from tidegate._server.web import (
    authentication,
    background,
    bodies,
    fields,
    protocol,
    routing,
    secret_keys,
)
from tidegate.guards import _bounds as guards

CATALOGUE: dict[str, dict[ModuleType, dict[str, str]]] = {
    "Requests": {
        bounds: {
            "MAX_JSON_BYTES": "A JSON body",
            "MAX_JSON_DEPTH": "Levels of nesting in JSON",
            "MAX_JSON_FIELDS": "Fields in one JSON object",
            "MAX_JSON_CONTAINERS": "Arrays and objects in a JSON body",
        },
        protocol: {
            "MAX_HEADER_BYTES": "A request's headers",
            "READ_TIMEOUT_SECONDS": "Sending the headers, or a pause in the body",
            "MIN_BODY_BYTES_PER_SECOND": "The slowest that a body may arrive",
            "IDLE_TIMEOUT_SECONDS": "An idle connection",
        },
        fields: {"MAX_NAME_LENGTH": "Characters in a name, an external id or a client id"},
        lists: {"MAX_LIST_ROWS": "Rows in one page of a list"},
        errors: {"MAX_FIELD_ERRORS": "Bad fields named in one error"},
        engines: {
            "CONNECT_TIMEOUT_SECONDS": "Connecting to the database",
            "STATEMENT_TIMEOUT_SECONDS": "A database statement, or a wait for a lock",
        },
    },
    "Sharing a node": {
        bodies: {
            "MAX_HELD_BYTES": "Bodies under way to one route, for a workspace or a tenant's runs",
            "MAX_NODE_HELD_BYTES": "Large bodies under way in one worker",
            "LEAST_HELD_BYTES": "What a request with a small body counts as",
        },
        routing: {
            "LARGE_BODY_BYTES": "A JSON body that waits for its workspace's others",
            "CONCURRENT_LARGE_BODIES": "Those that a worker handles at once",
        },
        time_sharing: {
            "ITEMS_PER_STEP": "Rows, runs or deliveries handled between two looks for checks",
            "MAX_STEP_BYTES": "The events or inputs that are written in one such step",
            "MAX_ON_LOOP_BYTES": "A body that is parsed on the event loop, and not in a thread",
            "LARGE_READ_BYTES": "One read of a body, past which the next read waits for a turn",
        },
        check_queue: {
            "MAX_COUNTERS_IN_FLIGHT": "Counters that a worker has with Redis, before checks queue",
            "MAX_QUEUED_CHECKS": "A workspace's checks in that queue",
            "DEADLINE_PERCENT": "A check's whole wait, as a percentage of the store's time-out",
        },
        load: {
            "STALL_SECONDS": "A delay of the event loop that counts as overload",
            "OVERLOAD_SHOWN_SECONDS": "How long readiness shows an overload",
        },
        storage: {"RECOUNT_SECONDS": "Until room that a tenant has freed can be used again"},
        open_files: {"MAX_RESERVED_FILES": "Open files kept from connections: a quarter, up to"},
        background: {"FIRST_PAUSE_SECONDS": "From a node's start to its first retention sweep"},
        wakeups: {"PASS_ON_SECONDS": "Until a traffic node tells other nodes of new work"},
    },
    "Checks": {
        bounds: {
            "LIMIT_SIZE": "A limit's size, or a bucket's burst",
            "UNIT_LIMIT_SIZE": "The same, for a limit with a unit",
            "AMOUNT": "A check's amount of one unit",
            "MAX_AMOUNTS_PER_CHECK": "Units in a check's amounts",
            "MAX_TOTAL": "A total in usage, past which it stops growing",
            "WINDOW_MS": "A limit's window",
            "CHECK_COST": "A check's cost",
            "LIMIT_COST": "A limit's own cost",
            "LIMITS_PER_CHECK": "Limits in one check, tenant twins included",
            "MAX_LIMITS_PER_UNIT": "Of those, limits on one unit, with no unit, or concurrent",
            "CHECKS_PER_BATCH": "Checks in one batch",
            "LEASE_MS": "A reservation's lease",
        },
        authorize: {
            "MAX_PATH_LENGTH": "Characters in a path that is sent to authorize",
            "MAX_ADDRESS_LENGTH": "Characters in a client's address that is sent to authorize",
            "MAX_CALLS_PER_BATCH": "Requests and endings in an SDK's batch for authorize",
        },
        authorize_answers: {"OUTAGE_MS": "How long a client may repeat a pass in an outage"},
        check_shapes: {"DEFAULT_LEASE_MS": "That lease, if a reserve over HTTP names none"},
        concurrent: {"HINTED_WAIT_MS": "The wait that a full concurrent limit suggests"},
        reservations: {
            "CORRECTABLE_AFTER_LEASE_MS": "After its lease, until a reservation is forgotten",
            "MAX_REFUNDABLE_CHARGES": "Raises of one estimate that can be refunded",
        },
        memory: {
            "MAX_COUNTERS": "Counters in a gate's memory store, or of one project and env",
            "MAX_SHARED_COUNTERS": "Counters in a server's memory store",
            "PROJECT_MULTIPLE": "A project and env's share, in multiples of the free room",
            "WORKSPACE_MULTIPLE": "A workspace's share, likewise",
        },
        counter_file: {"SAVE_INTERVAL_SECONDS": "Between saves of the memory store"},
        batch: {"MAX_COUNTERS_PER_CALL": "Counters in one call to Redis"},
        failover: {
            "COOLDOWN_SECONDS": "Before a failed counter store is tried again",
            "WARNING_INTERVAL_SECONDS": "Between warnings that metering is off",
            "MAX_LOCAL_COUNTERS": "Counters kept in the process while the store fails",
        },
    },
    "Quotas and credits": {
        quotas: {
            "MAX_QUOTAS": "Quotas in a plan or an override",
            "MAX_NOTIFY": "Percentages in a quota's `notify`",
            "PERCENT": "One of those",
        },
        grants: {
            "GRANT_AMOUNT": "One grant of credits",
            "MAX_NOTE_LENGTH": "Characters in its note",
        },
        bookkeeper: {
            "TICK_SECONDS": "Between two postings of a workspace's quotas to the books, at least",
            "MAX_ROUND_SECONDS": "The same, at most, unless a posting takes longer",
            "MAX_UNPOSTED_QUOTAS": "A workspace's quotas that wait to be posted, in one worker",
        },
        statements: {"CLOSED_AFTER_SECONDS": "From a period's end until its statement is closed"},
        upkeep: {"REVIEW_SECONDS": "Between two looks for periods that have ended"},
    },
    "Secret keys": {
        authentication: {
            "FAILED_AUTHENTICATIONS": "Failed authentications from one address",
            "MAX_WATCHED_ADDRESSES": "Addresses whose failures a node counts",
        },
        secret_keys: {
            "GRACE_SECONDS": "How long checks accept a cached key with no database",
            "MAX_CACHED_KEYS": "Secret keys in a node's cache",
        },
    },
    "Policies": {
        files: {"MAX_POLICY_BYTES": "A policy file"},
        policy: {
            "MAX_PLANS": "Plans in a policy",
            "MAX_ROUTES": "Routes in a policy",
            "MAX_UNITS": "Units in a policy",
        },
        address_rules: {"MAX_EXEMPT_NETWORKS": "Addresses and ranges in ip_exempt"},
        requirements: {
            "MAX_RESPELLED_PATH": "Characters in an odd path before it needs every permission"
        },
        warnings: {"MAX_POLICY_WARNINGS": "Warnings that are shown for one policy"},
        templates: {"MAX_TEMPLATE_CHARACTERS": "Characters in a route's method and template"},
        rates: {"MAX_RATE_CHARACTERS": "Characters in a rate"},
        layers: {"CAP": "A cap", "TENANT_MULTIPLIER": "The tenant multiplier"},
    },
    "API keys": {
        keys: {"ROTATION_GRACE_SECONDS": "A rotation's grace period"},
        api_keys: {
            "MAX_KEY_LENGTH": "Characters in an imported key",
            "MAX_METADATA_BYTES": "A key's or a tenant's metadata",
            "BOOST_FACTOR": "A boost's factor",
        },
        permissions: {"MAX_PERMISSIONS": "Permissions of one key, or that one route requires"},
        key_hashes: {"KEYS_PER_IMPORT": "Keys in one call of the import route"},
        last_use: {
            "LAST_USE_SECONDS": "Between a node's writes of keys' last use",
            "MAX_NOTED_KEYS": "Keys whose last use is waiting for that",
        },
        clients: {"MAX_CLIENTS_PER_PRACTICE": "Clients that one tenant may act for"},
        key_cache: {
            "POLL_SECONDS": "Between a node's looks for other nodes' changes",
            "MAX_STALE_SECONDS": "The oldest data that verify answers from",
            "MAX_CACHED_PROJECTS": "Projects in a node's key cache",
            "MAX_CACHED_RECORDS": "Keys, tenants and clients in a node's key cache",
        },
        digest_filter: {"FILTER_BYTES": "A node's filter of known keys"},
        cached_project: {
            "UNKNOWN_KEY_LOOK_UPS_PER_SECOND": "Unknown keys that a node looks up, per project"
        },
    },
    "Feed": {
        feed: {"MAX_FEED_WAIT_SECONDS": "A long poll"},
        feed_reading: {"RECORDS_PER_PAGE": "Tenants, or keys, in one page"},
        feed_pages: {
            "MAX_SHARED_PAGE_BYTES": "The pages that a worker keeps, to share among followers",
            "SHARED_PAGE_SECONDS": "How long it keeps one",
        },
        changes: {"KEPT_FEED_ENTRIES": "Changes that a cursor may be behind"},
    },
    "Usage": {
        usage: {
            "EVENTS_PER_BATCH": "Events in one ingested batch",
            "EVENT_COUNT": "An event's count",
            "EVENT_UNITS": "An event's units",
            "MAX_ROUTE_LENGTH": "Characters in an event's route",
            "MAX_TALLIED_ROWS": "Rows of usage waiting to be stored, per project and env",
        },
        ingest: {
            "MINUTE_RETENTION_DAYS": "How long usage is kept by the minute",
            "HOUR_RETENTION_DAYS": "How long usage is kept by the hour",
            "BATCH_RETENTION_DAYS": "How long a repeated batch is recognised",
            "MAX_AHEAD_SECONDS": "How far an ingested time may be ahead of the server's clock",
            "PRUNE_SECONDS": "Between removals of usage that is old, or of a deleted project",
        },
        recorder: {
            "FLUSH_SECONDS": "Between writes of verify's usage",
            "MAX_FLUSH_SECONDS": "The same, when very many keys are in use",
        },
        usage_queries: {
            "MAX_STEP_DAYS": "A step of a usage query",
            "MAX_FIGURES_PER_BATCH": "Amounts and shadow denials in one ingested batch",
        },
    },
    "Events": {
        events: {
            "MAX_TYPE_LENGTH": "Characters in an event's type",
            "MAX_DATA_BYTES": "An event's data, as compact JSON",
            "MAX_WRITTEN_DATA_BYTES": "An event's data, with its spaces and escapes",
            "MAX_EVENTS_PER_BATCH": "Events in one batch",
            "MAX_DATA_DEPTH": "Levels of nesting in an event's data",
        },
        ledger: {"MAX_LEDGER_PAGE_BYTES": "The events in one page of the ledger"},
        limit_notices: {
            "UNKNOWN_LIMIT_WINDOW_SECONDS": "Between limit.exceeded events for an unknown limit"
        },
        retention: {
            "EVENT_RETENTION_DAYS": "How long an event is kept, unless a delivery is pending",
            "PRUNE_SECONDS": "Between removals of events that are old, or of a deleted project",
        },
    },
    "Webhooks": {
        guard: {"MAX_URL_LENGTH": "Characters in a URL"},
        webhook_fields: {"MAX_EVENT_TYPES": "Event types that a webhook names"},
        signing: {"OLD_SECRET_SECONDS": "How long a rotated secret still signs"},
        delivery: {
            "MAX_CONCURRENT_DELIVERIES": "Attempts that a node makes at once",
            "KEPT_REPLY_BYTES": "The part of a reply that is recorded",
            "REPLY_BODY_SECONDS": "Waiting for that part, after the status",
        },
        retries: {"MAX_RETRY_AFTER_SECONDS": "The longest Retry-After that is heeded"},
        worker: {
            "POLL_SECONDS": "Between a node's looks for work that it was not told of",
            "FINISH_AT_SHUTDOWN_SECONDS": "Finishing attempts at shutdown",
        },
    },
    "Workflows": {
        workflows: {"MAX_WORKFLOWS_PER_TENANT": "Workflows of one tenant"},
        schedules: {"MAX_SCHEDULE_LENGTH": "Characters in a schedule"},
        cron: {"SCHEDULE_POLL_SECONDS": "Between a node's looks for ticks that are due"},
        triggers: {
            "MAX_COPIED_INPUT_BYTES": "Copies of an event for its runs, before they share one",
            "MAX_CHAINED_RUNS_PER_MINUTE": "A tenant's runs that run.failed starts in a minute",
        },
        inputs: {"MAX_REFUSED_INPUT_BYTES": "The inputs that are kept of a tenant's refused runs"},
        run_request: {
            "MAX_INPUT_BYTES": "A run's input",
            "SMALL_INPUT_BYTES": "An input that is always kept, and counts toward no bound",
            "MAX_CONTENT_TYPE_LENGTH": "Characters in its content type",
        },
        admission: {"MAX_WAITING_RUNS": "A tenant's deferred runs"},
        refusals: {"RECORDED_REFUSALS_PER_MINUTE": "A tenant's refused runs recorded in a minute"},
        sync_runs: {
            "MAX_SYNC_REPLY_BYTES": "A target's reply to a sync run",
            "MAX_SYNC_CALLS": "A tenant's sync runs that a node calls at once",
        },
        dispatcher: {
            "MAX_DISPATCHED_TENANTS": "Tenants whose async runs a node calls at once",
            "SHARED_CALLS": "Calls that a node shares out evenly among them",
        },
        calls: {"KEPT_OUTPUT_BYTES": "The part of a target's reply that is recorded"},
        history: {"LISTED_INPUT_BYTES": "The part of a run's input that a list shows"},
        removal: {
            "RUN_RETENTION_DAYS": "How long a run is kept after it ends",
            "RUN_PRUNE_SECONDS": "Between removals of old runs",
        },
        run_urls: {"MAX_CACHED_WORKFLOWS": "Run URLs in a node's cache"},
    },
    "Metrics": {workers: {"SHARE_SECONDS": "Between a worker's reports to its node's metrics"}},
    "Console": {
        followers: {"STORE_FOLLOWERS_SECONDS": "Until every node knows that a 0.1 SDK follows"},
        console: {
            "SESSION_SECONDS": "A console session",
            "ROWS_PER_PAGE": "Rows in one page of the console",
            "METERED_SUBJECTS": "Keys, or clients, whose limits a tenant's page reads",
            "METERED_ROUTE_LIMITS": "Counters of route limits that it reads",
            "SEARCHED_AUDIT_ENTRIES": "Audit entries that one page of a search reads",
            "LISTED_REFUSED_TENANTS": "Refused tenants that the console lists",
        },
    },
    "Portal": {
        portal: {
            "LINK_SECONDS": "A portal link that has not been opened",
            "SESSION_SECONDS": "A portal session",
            "ENDED_LINK_KEPT_SECONDS": "How long an ended link's page still leads to the vendor",
            "REQUESTS": "A tenant's requests to the portal, in each worker",
            "CONCURRENT_REQUESTS": "Those that are served at once",
            "CHANGES": "A tenant's forms in the portal, in each worker",
            "FAILED_LOOK_UPS": "Portal links and sessions that don't work, from one address",
            "MAX_REMEMBERED": "Sessions, tenants or addresses that a worker keeps those limits for",
            "MAX_FORM_BYTES": "A form in the portal",
            "MAX_REDELIVERED": "A webhook's latest deliveries that the portal can send again",
            "METERED_SUBJECTS": "Keys, or clients, whose limits the portal's Usage page reads",
            "METERED_ROUTE_LIMITS": "Counters of route limits that the Usage page reads",
        },
    },
    "Guards": {
        guards: {
            "MAX_DOCX_BYTES": "A .docx file",
            "MAX_DOCX_ENTRIES": "Entries in a .docx file",
            "MAX_DOCX_TEXT_BYTES": "The text parts of a .docx file, expanded",
            "MAX_DOCX_INDEX_BYTES": "The index of a .docx file, or its styles",
            "MAX_DOCX_INFLATED_BYTES": "A whole .docx file, expanded",
            "MAX_XML_DEPTH": "Levels of nesting in its XML",
            "MAX_XML_NAMESPACE_LENGTH": "Characters in an XML namespace",
            "MAX_UNKNOWN_ELEMENTS": "Unknown elements that the result for a .docx file names",
            "DOCX_CPU_MS": "CPU time to read a .docx file",
            "DOCX_SECONDS": "Time to read a .docx file",
            "DOCX_MEMORY_BYTES": "Memory to read a .docx file",
            "MAX_PDF_BYTES": "A PDF",
            "SCAN_SECONDS": "A virus scan",
            "MAX_PATTERN_LENGTH": "Characters in a pattern",
            "COMPILE_CPU_MS": "CPU time to compile a pattern",
            "PROBE_LENGTH": "Characters in the longest text that a pattern is tried on",
            "PROBE_CPU_MS": "CPU time for one such text",
            "TRIAL_CPU_MS": "CPU time to try a pattern",
            "TRIAL_SECONDS": "Time to try a pattern",
            "CACHED_TRIALS": "Tried patterns that are remembered",
            "VALUE_CPU_MS": "CPU time to match one value",
            "MATCH_CPU_MS": "CPU time to match a request's values",
            "MATCH_SECONDS": "Time to match a request's values",
            "PATTERN_MEMORY_BYTES": "Memory for patterns",
            "MAX_CONCURRENT_GUARDS": "Guard checks at once",
            "MAX_CHILDREN_PER_KIND": "Processes for each kind of guard",
        },
    },
}

SETTINGS = {
    "store_timeout_ms": "One call to the counter store",
    "hot_auth_cache_ms": "How long a secret key is reused after it was looked up",
    "webhook_timeout_seconds": "One attempt at a delivery",
    "webhook_retry_seconds": "The waits between a delivery's attempts",
    "run_timeout_seconds": "One call to a workflow's target",
    "run_retry_seconds": "The waits between an async run's attempts",
    "run_concurrency": "A tenant's async runs that are called at once, over all nodes",
    "tenant_storage_mb": "Megabytes of a tenant's run inputs, and of its undelivered events",
    "lease_seconds": "Until a dead node's work is taken over",
}
