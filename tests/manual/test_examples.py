"""Every fenced block of the manual is run, or given to the tool that reads it."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import flask
import pytest
import sqlalchemy as sa
import urllib3
from anyio.from_thread import start_blocking_portal

from tests.guards.documents import docx, paragraph
from tests.guards.scanners import CLEAN_PDF, Clamd
from tests.manual.given import GIVEN
from tests.manual.pages import BLOCKS, ROOT, block, filled
from tests.manual.running_api import move_over
from tests.manual.terminal import Terminal, fields
from tests.support.processes import free_port, program, wait_until
from tests.support.project import Project, Server
from tests.support.receiver import Receiver
from tidegate import Caller, Gate, Limit, Policy, TidegateError
from tidegate.flask import Tidegate
from tidegate.outbox import emit, outbox_table

NOT_RUN = {
    block("README.md", "scripts/check"): "It installs packages, and runs these tests.",
    block("reliability.md", "benchmarks.soak"): "It takes minutes. test_soak.py has a short form.",
    block("architecture.md", "caller -> middleware"): "It is a diagram.",
    block("from-node.md", "express"): "test_other_languages.py runs it.",
}
# test_monthly_plan.py runs these, since they need a stand-in for Stripe.
ELSEWHERE = {each for each in BLOCKS if each.page == "sell-a-monthly-plan.md"}
ELSEWHERE -= {block("sell-a-monthly-plan.md", "[plans.pro]")}
# test_first_steps.py runs these, and compares their output.
ELSEWHERE |= {each for each in BLOCKS if each.page == "tutorial.md"}
ELSEWHERE |= {block(page, "$ curl") for page in ("README.md", "limit-a-web-application.md")}
# The tests below serve these files of examples/.
RECEIVERS = {"send-webhooks.md": "webhook_receiver.py", "run-workflows.md": "workflow_target.py"}
ELSEWHERE |= {
    block(page, (ROOT / "examples" / name).read_text()) for page, name in RECEIVERS.items()
}
TRIED = set(ELSEWHERE)


def each(language):
    """Runs a test for every block in that language."""
    found = [one for one in BLOCKS if one.language == language and one not in ELSEWHERE]
    assert found, language
    TRIED.update(found)
    return pytest.mark.parametrize("example", found, ids=lambda example: example.page)


def shown(page, **phrases):
    """Gives a test the text of the page's block with each phrase, under that argument's name."""
    found = [block(page, phrase) for phrase in phrases.values()]
    TRIED.update(found)
    return pytest.mark.parametrize(list(phrases), [[one.text for one in found]], ids=[page])


def test_every_block_is_tried_or_says_why_not():
    assert set(BLOCKS) - TRIED == set(NOT_RUN)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual"), outbound_allow="127.0.0.1") as server:
        yield server


@pytest.fixture
def project(server):
    return Project(server)


@pytest.fixture
def real(server, project):
    """What stands in for the manual's placeholders and addresses."""
    return {
        "https://limits.example": server.url,
        "http://127.0.0.1:8470": server.url,
        "krsk_…": server.workspace["secret_key"],
        "9000": free_port(),
        '"…"': f'"{project.id}"',
    }


@pytest.fixture
def terminal(tmp_path, real, server, project):
    with Terminal(tmp_path, real, url=server.url, project_id=project.id) as terminal:
        yield terminal


@pytest.fixture
def signed_in(terminal):
    terminal.type("export TIDEGATE_SECRET_KEY=krsk_…")
    return terminal


@pytest.mark.slow
@each("python")
def test_python_runs(example, real, project, tmp_path):
    tenant = project.new_tenant()["id"]
    project.ok("POST", "/v1/events", {"tenant_id": tenant, "type": "invoice.paid", "data": {}})
    real |= {"redis://127.0.0.1:6379": "memory://", "redis:// URL": "URL", "TENANT_ID": tenant}
    real["sqlite:///shop.db"] = f"sqlite:///{tmp_path}/shop.db"
    given = [text for name, text in GIVEN.items() if re.search(rf"\b{name}\b", example.text)]
    command = [sys.executable, "-c", filled("\n".join([*given, example.text]), real)]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each("toml")
def test_a_policy_loads(example, tmp_path):
    table = "" if example.text.startswith(("[", "units")) else "[default]\n"
    (file := tmp_path / "tidegate.toml").write_text(table + example.text)
    Policy.load(file)


@shown("tenants-and-keys.md", commands="policy apply")
def test_from_a_policy_to_usage(commands, terminal):
    *_, spent, denied, _, allowed, rotated, revoked, _ = map(fields, terminal.type(commands))
    assert "key.1h=0" in spent["remaining"] and denied["denied_by"] == "key.1h"
    assert "key.1h=96" in allowed["remaining"]
    assert rotated["key"].startswith("tg_live_") and revoked["status"] == "revoked"
    wait_until(lambda: "key.1h=1" in terminal.type(commands.splitlines()[-1])[0])


@shown("replay-a-log.md", command="policy replay", report="Replayed 9 requests")
def test_a_log_is_replayed(command, report, terminal):
    assert terminal.type(command) == [report]


@pytest.mark.slow
@shown("add-to-a-running-api.md", replay="policy replay", load="key import", watch="key list")
def test_an_api_with_customers_is_moved_over(replay, load, watch, signed_in, project):
    move_over(signed_in, project, replay, load, watch)


@shown("check-api.md", curl="ratelimit/check")
def test_a_check(curl, signed_in):
    verdict = json.loads(*signed_in.type(curl))
    assert verdict["headers"]["RateLimit-Policy"] == '"hourly";q=500;w=3600'
    assert verdict["limits"][0]["remaining"] == 499


@shown("send-webhooks.md", commands="webhook publish")
def test_a_webhook_reaches_the_example_receiver(commands, terminal):
    terminal.type(commands)
    wait_until(lambda: "delivered" in terminal.type(commands.splitlines()[-1])[0])
    assert "handled invoice.paid {'invoice': 'A-17'}" in terminal.running[0].output()


@shown("send-webhooks.md", commands="webhook redeliver")
def test_a_backlog_is_repaired(commands, signed_in, project):
    tenant = {"tenant_id": project.new_tenant()["id"]}
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Receiver()) as moved:
        moved.answers["/old"] = 410
        webhook = project.ok("POST", "/v1/webhooks", tenant | {"url": f"{moved.url}/old"})["id"]
        for _ in range(42):
            project.ok("POST", "/v1/events", tenant | {"type": "invoice.paid", "data": {}})
        wait_until(lambda: project.ok("GET", f"/v1/webhooks/{webhook}")["circuit"] == "open")
        signed_in.real |= {"WEBHOOK_ID": webhook, "https://…": f"{moved.url}/new"}
        listed, pending, *_ = signed_in.type(commands)
        assert webhook in listed and pending.count("pending") == 42
        wait_until(lambda: 42 in moved.sequences("/new"))
        assert moved.sequences("/new") == [*range(1, 41), 42]


@shown("run-workflows.md", commands="workflow create")
def test_a_workflow_calls_the_example_target(commands, terminal):
    *_, answer, _, _ = terminal.type(commands)
    assert answer.endswith('{"words":3}') and "x-ratelimit-limit: 30" in answer.lower()
    wait_until(lambda: terminal.type(commands.splitlines()[-1])[0].count("succeeded") == 2)


@shown("publish-events-in-a-transaction.md", commands="outbox relay")
def test_the_relay_forwards_an_event(commands, terminal, project, postgres):
    tenant, url = project.new_tenant()["id"], postgres.new_database()
    shop = sa.create_engine(url.replace(":", "+psycopg:", 1), poolclass=sa.NullPool)
    with shop.begin() as connection:
        outbox_table(sa.MetaData()).create(connection)
        event_id = emit(connection, tenant_id=tenant, type="invoice.paid", data={})
    terminal.real |= {"postgresql://shop@db/shop": url, "krsk_…": project.secret_key}
    terminal.type(commands)
    (event,) = wait_until(lambda: project.ok("GET", f"/v1/events?tenant_id={tenant}")["data"])
    assert event["id"] == str(event_id)


@shown("check-uploads.md", curl="guards/docx")
def test_a_document_is_read(curl, signed_in):
    (signed_in.folder / "contract.docx").write_bytes(docx(paragraph("Agreed")))
    assert json.loads(*signed_in.type(curl))["text"] == "Agreed"


@pytest.mark.slow
@shown("guards.md", options="AlertExceedsMax", serve="TIDEGATE_CLAMD_URL")
def test_a_server_scans_with_clamd(options, serve, terminal, tmp_path_factory):
    port = free_port()
    with Clamd(tmp_path_factory.mktemp("clamd"), *options.splitlines()) as clamd:
        terminal.real["unix:///var/run/clamav/clamd.ctl"] = clamd.unix_url
        terminal.real["tidegate serve"] = f"tidegate serve --port {port}"
        terminal.type(serve)
        key = (terminal.folder / "tidegate-data/secret-key").read_text().strip()
        url, headers = f"http://127.0.0.1:{port}/v1/guards/pdf", {"Authorization": f"Bearer {key}"}
        with urllib3.PoolManager(headers=headers) as http:
            assert http.request("POST", url, body=CLEAN_PDF).json() == {"scanned": True}


@pytest.mark.slow
@shown("help-a-refused-customer.md", command="tidegate demo")
def test_the_demo_says_how_to_sign_in(command, terminal):
    assert re.search(
        r"http://127\.0\.0\.1:\d+/console\s+Secret key +krsk_", *terminal.type(command)
    )


@shown("operations.md", move="move-to-postgres", back_up="pg_dump", restore="pg_restore")
def test_a_deployment_is_moved_backed_up_and_restored(move, back_up, restore, terminal, postgres):
    def workspace_in(url):
        terminal.env["TIDEGATE_DATABASE_URL"] = url
        return fields(*terminal.type("tidegate workspace add-key"))["workspace_id"]

    workspace = fields(*terminal.type("tidegate workspace create shop"))["workspace_id"]
    moved, restored = postgres.new_database(), postgres.new_database()
    terminal.real["postgresql://tidegate@db.example/tidegate"] = moved
    terminal.type(move)
    assert workspace_in(moved) == workspace
    terminal.type(back_up)
    terminal.env["TIDEGATE_DATABASE_URL"] = restored
    terminal.type(restore)
    assert workspace_in(restored) == workspace_in("sqlite:///backup.db") == workspace


@each("nginx")
def test_nginx_accepts_it(example, tmp_path):
    shutil.copytree(ROOT / "deploy/nginx", tmp_path, dirs_exist_ok=True)
    # Even a test of the configuration binds its addresses, and makes its folders.
    text = example.text.replace("server {", f"server {{ listen 127.0.0.1:{free_port()};")
    for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"):
        text += f"{use}_temp_path {tmp_path / use};"
    main = f"pid {tmp_path}/pid; error_log stderr; events {{}} http {{ access_log off; {text} }}"
    (file := tmp_path / "nginx.conf").write_text(main)
    subprocess.run([program("nginx"), "-t", "-c", file], check=True)


@each("caddyfile")
def test_caddy_accepts_it(example, tmp_path):
    shutil.copytree(ROOT / "deploy/caddy", tmp_path, dirs_exist_ok=True)
    (tmp_path / "Caddyfile").write_text(example.text)
    env = {"HOME": str(tmp_path), "TIDEGATE_PROJECT_ID": "P", "TIDEGATE_SECRET_KEY": "S"}
    adapted = subprocess.check_output([program("caddy"), "adapt"], cwd=tmp_path, env=env)
    assert b"/v1/forward-auth/P" in adapted


@shown("audit-and-usage.md", batch="batch_id")
def test_a_batch_is_ingested(batch, real, project):
    real[json.loads(batch)["events"][0]["at"]] = datetime.now(UTC).isoformat()
    project.ok("POST", "/v1/ingest", json.loads(filled(batch, real)))
    assert project.usage() == (0, 3)


@shown("audit-and-usage.md", array="previous hash")
def test_an_audit_hash_is_made_as_described(array, project):
    project.new_tenant(name="Café")
    entry, previous = project.ok("GET", "/v1/audit?order=newest&limit=2")["data"]
    entry["previous hash"] = previous["hash"]
    values = [entry[name] for name in array.strip("[]\n").split(", ")]
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest() == entry["hash"]


@shown("rate-limits-for-your-customers.md", body="RATE_LIMITED")
def test_a_refusal_looks_as_shown(body):
    app, policy = flask.Flask("api"), Policy.from_dict({"default": {"limits": "1/42s"}})
    Tidegate(app, policy=policy, identify=lambda _: Caller(key="k"))
    _, refusal = (app.test_client().get("/") for _ in range(2))
    assert refusal.json == json.loads(body.replace("42", refusal.headers["Retry-After"]))


@shown("rate-limits-for-your-customers.md", body="QUOTA_EXCEEDED")
def test_a_spent_quota_looks_as_shown(body):
    policy = {"default": {"quotas": "1,000/month"}, "routes": {"/": {"cost": 1_000}}}
    app = flask.Flask("api")
    Tidegate(app, policy=Policy.from_dict(policy), identify=lambda _: Caller(tenant="acme"))
    refusal = [app.test_client().get("/") for _ in range(3)][-1].json
    assert refusal == json.loads(body.replace("2030-02-01", refusal["details"]["resetsAt"][:10]))


@shown("policy.md", message="did you mean")
def test_a_mistake_is_reported_as_shown(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tidegate.toml").write_text('[plans.starter]\nlimts = "5/hour"')
    with pytest.raises(TidegateError) as raised:
        Policy.load("tidegate.toml")
    assert raised.value.message == message.strip()


@shown("architecture.md", names="tg:{")
def test_counters_are_named_as_shown(names, redis):
    shared, own = ([Limit.parse("1/hour", scope=scope, name="a")] for scope in ("tenant", "key"))
    with Gate(redis.url, namespace="SPACE", timeout=20) as gate:
        gate.check(shared, key="KEY", tenant="TENANT")
        gate.check(own, key="KEY", tenant="TENANT")
        gate.check(own, key="KEY")
    expected = re.findall(r"^\S+", names.replace("ID:WINDOW_MS:A", "a.1h:3600000:s"), re.MULTILINE)
    assert {name.decode() for name in redis.call("KEYS", "*")} == set(expected)
