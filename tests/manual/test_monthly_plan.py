"""The guide's two programs, with Stripe's own library. A stand-in takes the place of Stripe."""

import hmac
import json
import subprocess
import sys
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

import pytest
import urllib3

from tests.manual.pages import ROOT, block
from tests.manual.terminal import Terminal
from tests.support.processes import free_port, wait_until
from tests.support.project import Project, Server

PAGE = "sell-a-monthly-plan.md"
COMMANDS = block(PAGE, "tidegate policy apply")


class MeterEvents(BaseHTTPRequestHandler):
    """Keeps each event once for its identifier, and answers with the server's `status`."""

    def do_POST(self):
        assert self.path == "/v1/billing/meter_events"
        assert self.headers["Authorization"] == "Bearer sk_test_stand_in"
        event = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.events.setdefault(event["identifier"], event)
        failure = {"error": {"type": "api_error", "message": "The answer was lost."}}
        body = {"object": "billing.meter_event"} if self.server.status == 200 else failure
        self.send_response(self.server.status)
        self.send_header("Stripe-Should-Retry", "false")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def stripe():
    with HTTPServer(("127.0.0.1", 0), MeterEvents) as server:
        server.events, server.status = {}, 200
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("billing")) as server:
        yield server


@pytest.fixture
def project(server):
    return Project(server)


@pytest.fixture
def terminal(tmp_path, server, project):
    real = {"http://127.0.0.1:8470": server.url, "krsk_…": server.workspace["secret_key"]}
    with Terminal(tmp_path, real | {'"…"': project.id, "9000": free_port()}) as terminal:
        yield terminal


def test_the_guide_shows_the_files_as_they_are():
    for name in ("monthly_plan.py", "monthly_plan.toml"):
        text = (ROOT / "examples" / name).read_text()
        assert block(PAGE, text).text == text


def send_event(url, kind, secret="whsec_from_stripe", **session):
    usual = {"object": "checkout.session", "id": "cs_1", "customer": "cus_42"}
    usual |= {"payment_status": "paid", "metadata": {"pack": "small"}}
    body = json.dumps({"object": "event", "type": kind, "data": {"object": usual | session}})
    now = int(time.time())
    digest = hmac.digest(secret.encode(), f"{now}.{body}".encode(), "sha256").hex()
    headers = {"Stripe-Signature": f"t={now},v1={digest}", "Content-Type": "application/json"}
    with urllib3.PoolManager() as http:  # uvicorn hangs up after a handler's exception.
        return http.request("POST", f"{url}/stripe", body=body, headers=headers).status


@pytest.mark.slow
def test_a_quota_runs_out_and_a_payment_extends_it_once(terminal):
    serving, _, rest = COMMANDS.text.partition("&\n")
    terminal.type(f"{serving}&\n")
    url, key = (
        f"http://127.0.0.1:{terminal.real['9000']}",
        {"X-API-Key": terminal.real["tg_live_…"]},
    )
    wait_until(lambda: urllib3.request("GET", url).status == 401)
    first, second, third, _, status, statement = terminal.type(rest)
    assert first == second == '{"report":"ready"}' and "QUOTA_EXCEEDED" in third
    assert status.splitlines()[1].split()[:6] == ["quota.month", "100", "100", "0", "200", "0"]
    assert statement.split()[-5:] == ["no", "100", "100", "0", "0"]

    paid, paid_later = "checkout.session.completed", "checkout.session.async_payment_succeeded"
    assert send_event(url, paid, secret="whsec_other", id="cs_forged") == 400
    assert urllib3.request("POST", f"{url}/stripe", body=b"\xff").status == 400
    assert send_event(url, paid, customer="cus_unknown") == 500
    assert send_event(url, paid, id="cs_2", payment_status="unpaid") == 204
    assert send_event(url, paid, id="cs_3", metadata={}) == send_event(url, "invoice.paid") == 204
    assert [send_event(url, kind) for kind in (paid, paid, paid_later)] == [204] * 3
    grants = json.loads(*terminal.type("tidegate credits list cus_42 --json"))
    assert [(each["id"], each["amount"]) for each in grants] == [("welcome", 200), ("cs_1", 500)]
    wait_until(lambda: urllib3.request("POST", f"{url}/reports", headers=key).status == 200)


@pytest.mark.slow
def test_overage_reaches_the_meter_once_whatever_fails(terminal, project, stripe):
    terminal.type(COMMANDS.text.partition("tidegate tenant create")[0])
    tenant = project.new_tenant(plan="pro", external_id="cus_42")
    path, key = f"/v1/tenants/{tenant['id']}", project.new_key(tenant)
    project.ok("POST", f"{path}/credits", {"id": "pack", "amount": 500})
    env = terminal.env | {
        "STRIPE_API_BASE": f"http://127.0.0.1:{stripe.server_port}",
        "STRIPE_API_KEY": "sk_test_stand_in",
        "TIDEGATE_SECRET_KEY": project.ok("POST", "/v1/secret-keys", {"role": "support"})["key"],
    }

    def run_job(status=0):
        command = [sys.executable, "examples/report_overage.py"]
        done = subprocess.run(command, cwd=terminal.folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return [int(event["payload[value]"]) for event in stripe.events.values()]

    def ingest_late(count):
        at = closed["period_start"]
        event = {"at": at, "tenant_id": tenant["id"], "route": "", "allowed": True, "count": count}
        batch = {"project_id": project.id, "batch_id": str(count), "events": [event]}
        project.ok("POST", "/v1/ingest", batch)

    assert all(project.verify(key, cost=900)["verdict"]["allowed"] for _ in range(2))
    assert run_job() == []
    project.ok("PATCH", path, {"billing_anchor": "2020-01-17T05:43:00Z"})
    closed = project.ok("GET", f"/v1/statements?project_id={project.id}")["data"][0]
    stripe.status = 500
    assert run_job(status=1) == [300]
    stripe.status = 200
    ingest_late(7)
    assert run_job() == run_job() == [300, 7]
    last_second = int(datetime.fromisoformat(closed["period_end"]).timestamp()) - 1
    named = "event_name", "payload[stripe_customer_id]", "timestamp"
    for event in stripe.events.values():
        assert [event[name] for name in named] == ["requests_overage", "cus_42", str(last_second)]
