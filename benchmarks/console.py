"""Each page of the console and the portal with 10,000 tenants and 150,000 runs, and a tenth."""

import asyncio
import uuid
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from statistics import median
from time import perf_counter
from urllib.parse import urljoin

import urllib3

from benchmarks.control_plane import insert
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_tidegate
from tests.support.postgres_server import Postgres
from tests.support.processes import wait_until
from tidegate._core.policy import BUILT_IN_POLICY
from tidegate._server.db.database import Database
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.audit.tables import audit_entries
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.features.workflows.tables import runs, workflows

TENANTS, RUNS_PER_TENANT = 10_000, 15
LEAST_VIEWS = 3
FIRST_VIEW = "Overview, first view"
RANKED = "Fullest limit"

# Each page's address, and words that show that it did its work.
PAGES = {
    "Overview": ("live", RANKED),
    "Overview, empty env": ("test", "No test calls"),
    "Refused tenants": ("live/refused", "There are more"),
    "Tenants": ("live/tenants", "There are more"),
    "Tenants, one found": ("live/tenants?search=tenant+00777", "Tenant 00777"),
    "Tenants, by plan": ("live/tenants?plan=enterprise", "There are more"),
    "Tenants, by key": ("live/tenants?search=tg_live_…0777", "Tenant 00777"),
    "Tenant": ("live/tenants/{tenant}", "1 of 25 active keys"),
    "Billing": ("live/tenants/{tenant}/billing", "Balance: 500 requests"),
    "Projects": ("live/projects", "Rename"),
    "Policy": ("live/policy", "enterprise"),
    "Policy editor": ("live/policy/edit", "No changes"),
    "Webhooks": ("live/webhooks", "There are more"),
    "Webhooks, empty env": ("test/webhooks", "No test webhooks"),
    "Webhook": ("live/webhooks/{webhook}", "The circuit is open"),
    "Monitor": ("live/monitor", "There are more"),
    "Monitor, failed": ("live/monitor?status=failed", "RATE_LIMITED"),
    "Monitor, by reason": ("live/monitor?reason=TARGET_ERROR", "No run matches"),
    "Monitor, one tenant": ("live/monitor?tenant_id={tenant}", "15 runs"),
    "Monitor, rare source": ("live/monitor?source=manual", "No run matches"),
    "Monitor, empty env": ("test/monitor", "No test runs yet"),
    "Run": ("live/monitor/runs/{run}", "Details"),
    "Workflows": ("live/monitor/workflows", "There are more"),
    "Workflow": ("live/monitor/workflows/{workflow}", "Run URL"),
    "Audit": ("live/audit", "There are more"),
    "Audit, one tenant": ("live/audit?tenant_id={tenant}", "were granted"),
    "Audit, searched": ("live/audit?search=no+such+words", "The next page searches"),
    "Portal, usage": ("/portal/usage", "Credits: 500 requests"),
    "Portal, keys": ("/portal/keys", "1 of 25 active keys"),
    "Portal, webhooks": ("/portal/webhooks", "1 webhook"),
    "Portal, webhook": ("/portal/webhooks/{webhook}", "Deliveries have stopped"),
    "Portal, runs": ("/portal/runs", "15 runs"),
    "Portal, failed runs": ("/portal/runs?status=failed", "limit on runs"),
    "Portal, run": ("/portal/runs/{run}", "Details"),
}


def generated_rows(workspace, count):
    """Each tenant has a key, a webhook, a workflow, runs and an audit entry. Nothing is due."""
    now, plans = datetime.now(UTC), list(BUILT_IN_POLICY.plans)
    own = {name: workspace[name] for name in ("workspace_id", "project_id")}
    rows = {table: [] for table in (tenants, api_keys, webhooks, workflows, runs, audit_entries)}

    def add(table, **fields):
        rows[table].append(own | {"id": str(uuid.uuid4())} | fields)
        return rows[table][-1]["id"]

    for n in range(count):
        made = {"position": n, "created_at": now}
        plan = plans[n % len(plans)]
        tenant_id = add(tenants, name=f"Tenant {n:05}", plan=plan, disabled=False, **made)
        made |= {"tenant_id": tenant_id, "env": "live"}
        add(api_keys, kind="standard", digest=uuid.uuid4().bytes, hint=f"tg_live_…{n:04}", **made)
        made |= {"url": "http://127.0.0.1/", "secret": ""}
        add(webhooks, active=True, circuit_opened_at=None if n % 500 else now, **made)
        made |= {"mode": "async", "on_limit": "reject", "timezone": "UTC", "token_digest": b""}
        workflow_id = add(workflows, name="Sync", queue_id=tenant_id, **made)
        ran = {"tenant_id": tenant_id, "env": "live", "workflow_id": workflow_id}
        ran |= {"queue_id": tenant_id, "source": "webhook", "place": 0, "metered": True}
        ran |= {"created_ms": milliseconds(now), "finished_ms": milliseconds(now), "input": b"{}"}
        for turn in range(RUNS_PER_TENANT):
            status, reason = ("succeeded", None) if (n + turn) % 20 else ("failed", "RATE_LIMITED")
            add(runs, position=turn * count + n, status=status, reason=reason, **ran)
        entry = {"sequence": 100 + n, "at": now.isoformat(), "actor": "cli", "details": "{}"}
        rows[audit_entries].append(
            own | entry | {"action": "tenant.created", "target_id": tenant_id, "hash": ""}
        )
    return rows


async def analyse(url):
    async with Database(url) as database, database.write() as connection:
        await connection.exec_driver_sql("ANALYZE")


def report_usage(http, server, workspace, keys):
    """Every tenant has called in this hour, which is the most work for the Overview."""
    call = {"at": datetime.now(UTC).isoformat(), "route": ""}
    events = [
        call
        | {"tenant_id": key["tenant_id"], "key_id": key["id"], "allowed": n % 10 > 0}
        | {"count": n % 90 + 1}
        for n, key in enumerate(keys)
    ]
    batch = {"batch_id": "1", "project_id": workspace["project_id"], "events": events}
    call_api(http, server, workspace, "POST", "ingest", batch)


def sell_quota(http, server, workspace, tenant_id):
    call_api(http, server, workspace, "PATCH", f"tenants/{tenant_id}", {"quotas": "1,000/month"})
    grant = {"id": "1", "amount": 500}
    call_api(http, server, workspace, "POST", f"tenants/{tenant_id}/credits", grant)


def call_api(http, server, workspace, method, path, body):
    headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
    answer = http.request(method, f"{server.url}/v1/{path}", json=body, headers=headers)
    if answer.status >= 300:
        raise InvalidRun(f"{path} answered {answer.status}")
    return answer


def portal_cookie(http, server, workspace, tenant_id):
    can = {"can": ["usage", "keys", "webhooks", "runs"]}
    link = call_api(http, server, workspace, "POST", f"tenants/{tenant_id}/portal-links", can)
    opened = http.request("POST", link.json()["url"], redirect=False)
    return opened.headers["Set-Cookie"].partition(";")[0]


@contextmanager
def console(engine, count):
    with ExitStack() as stack:
        if engine == "postgres":
            url = stack.enter_context(Postgres()).new_database()
        else:
            url = f"sqlite:///{stack.enter_context(scratch_folder())}/tidegate.db"
        server, workspace = stack.enter_context(scratch_tidegate(database_url=url))
        http, rows = stack.enter_context(urllib3.PoolManager()), generated_rows(workspace, count)
        asyncio.run(insert(url, rows))
        sell_quota(http, server, workspace, rows[tenants][0]["id"])
        report_usage(http, server, workspace, rows[api_keys])
        if engine == "postgres":  # As autovacuum would have by now.
            asyncio.run(analyse(url))
        form = f"key={workspace['secret_key']}"
        signed_in = http.request("POST", f"{server.url}/console/sign-in", body=form, redirect=False)
        cookie = {"Cookie": signed_in.headers["Set-Cookie"].partition(";")[0]}
        firsts = {"tenant": tenants, "webhook": webhooks, "workflow": workflows, "run": runs}
        ids = {name: rows[table][0]["id"] for name, table in firsts.items()}
        cookie["Cookie"] += "; " + portal_cookie(http, server, workspace, ids["tenant"])
        del rows

        def view(path, words):
            home = f"{server.url}/console/{workspace['project_id']}/"
            address = urljoin(home, path.format(**ids))
            started = perf_counter()
            page = http.request("GET", address, headers=cookie)
            elapsed = (perf_counter() - started) * 1000
            if page.status != 200 or words.encode() not in page.data:
                raise InvalidRun(f"{path} answered {page.status}, without {words!r}")
            return elapsed

        def await_ranking():
            address = f"{server.url}/console/{workspace['project_id']}/live"
            wait_until(lambda: RANKED.encode() in http.request("GET", address, headers=cookie).data)

        def measure(seconds):
            await_ranking()
            figures = {FIRST_VIEW: first_view}
            for name, page in PAGES.items():
                times, end = [], perf_counter() + seconds / len(PAGES)
                if name.startswith("Portal"):  # More views would meet the portal's own limit.
                    end = 0
                while len(times) < LEAST_VIEWS or perf_counter() < end:
                    times.append(view(*page))
                figures[name] = median(times)
            return figures

        view(*PAGES["Overview, empty env"])  # Compiles its template, and ranks no live tenant.
        first_view = view("live", "Nearest their limits")
        await_ranking()
        for page in PAGES.values():
            view(*page)
        yield measure


def row(engine):
    return Row(
        engine,
        f"milliseconds for each page, on {engine}",
        lambda: {"full": console(engine, TENANTS), "a tenth": console(engine, TENANTS // 10)},
        [Target("full", "a tenth", name, 2, None, True) for name in (*PAGES, FIRST_VIEW)],
    )


if __name__ == "__main__":
    run(__doc__, [row("sqlite"), row("postgres")], package_versions("tidegate", "sqlalchemy"))
