"""The files in deploy/, run by each proxy with only addresses and credentials changed."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import pytest
from urllib3.connection import HTTPConnection

from tests.support.processes import Service, free_port, program, wait_until
from tests.support.project import Project, Server, bearer

DEPLOY = Path(__file__).parents[2] / "deploy"
POLICY = {
    "default": {"limits": "100/hour", "ip": "1000/hour"},
    "routes": {
        "POST /exports/{id}": {"cost": 25, "limits": "1/hour"},
        "POST /huge": {"cost": 101},
        "POST /login": {"ip": "2/hour", "public": True},
        "GET /status": {"exempt": True},
    },
}
FORGED = {
    name.replace("-", separator): "forged"
    for name in ("X-Tenant-Id", "X-Key-Id", "X-Client-Id")
    for separator in "-_"
}
PROXIES = [
    "nginx",
    "caddy",
    *(pytest.param(p, marks=pytest.mark.slow) for p in ("traefik", "envoy")),
]
CLIENTS = (f"127.0.0.{number}" for number in count(2))


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        read = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and not read.endswith(b"0\r\n\r\n"):
            read += self.rfile.readline()
        seen = {"line": f"{self.command} {self.path}", "read": len(read)}
        body = json.dumps(seen | {"headers": {k.lower(): v for k, v in self.headers.items()}})
        self.send_response(int(self.headers.get("X-Answer", 200)))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_OPTIONS = do_GET

    def log_message(self, *_):
        pass


class Proxy(Service):
    def __init__(self, name, folder, project, tidegate_port, api_port):
        self.name, self.project, port = name, project, free_port()
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        unprivileged = "".join(f"{each}_temp_path {folder}/{each};" for each in temporary)
        changes = {
            ":8470": f":{tidegate_port}",
            ":3000": f":{api_port}",
            "port_value: 8470": f"port_value: {tidegate_port}",
            "port_value: 3000": f"port_value: {api_port}",
            "0.0.0.0, port_value: 8080": f"127.0.0.1, port_value: {port}",
            '":8080"': f"127.0.0.1:{port}",
            "listen 8080": f"listen 127.0.0.1:{port}",
            ":8080 {": f":{port} {{\n\tbind 127.0.0.1",
            "YOUR_PROJECT_ID": project.id,
            "YOUR_SECRET_KEY": project.secret_key,
            "\nhttp {": f"\nhttp {{ access_log off; client_max_body_size 8m; {unprivileged}",
            "import tidegate.caddy": "{\n\tadmin off\n}\nimport tidegate.caddy",
        }
        for file in (DEPLOY / name).iterdir():
            text = file.read_text()
            for old, new in changes.items():
                text = text.replace(old, new)
            (folder / file.name).write_text(text)
        foreground = f"daemon off; master_process off; pid {folder}/pid; error_log stderr warn;"
        arguments = {
            "nginx": ["-c", folder / "nginx.conf", "-g", foreground],
            "caddy": ["run", "--config", folder / "Caddyfile"],
            "traefik": ["--configFile", "traefik.yaml"],
            "envoy": ["-c", "envoy.yaml", "--disable-hot-restart", "--concurrency", "1"],
        }
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        env |= {"TIDEGATE_PROJECT_ID": project.id, "TIDEGATE_SECRET_KEY": project.secret_key}
        command = [program(name), *arguments[name]]
        super().__init__(command, port, folder / "log", env=env, cwd=folder)

    def is_ready(self):
        # Traefik listens before it has read its routes.
        return super().is_ready() and self.call("GET /status").status != 404

    def call(self, line, headers=None, body=None, client="127.0.0.1"):
        """The path goes out as it is written."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60, source_address=(client, 0))
        try:
            connection.request(*line.split(), body, headers)
            reply = connection.getresponse()
        finally:
            connection.close()
        assert self.project.secret_key not in f"{reply.headers}{reply.data}"
        assert not [name for name in reply.headers if name.lower().startswith("x-tidegate")]
        return reply


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), trusted_proxies="127.0.0.1") as server:
        yield server


@pytest.fixture(scope="module")
def api_port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as api:
        threading.Thread(target=api.serve_forever, args=[0.05], daemon=True).start()
        yield api.server_port
        api.shutdown()


@pytest.fixture(scope="module", params=PROXIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def proxy(name, server, api_port, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    with Proxy(name, folder, Project(server, POLICY), server.port, api_port) as proxy:
        yield proxy


@pytest.fixture
def key(proxy):
    return proxy.project.new_key()


def quota(reply):
    return reply.headers["X-RateLimit-Limit"], reply.headers["X-RateLimit-Remaining"]


def passed(proxy, key, reply):
    """The plan's limit and what is left of it. Traefik can't add headers to a pass."""
    if proxy.name != "traefik":
        return quota(reply)
    assert "X-RateLimit-Limit" not in reply.headers
    headers = proxy.project.verify(key, cost=0)["verdict"]["headers"]
    return headers["X-RateLimit-Limit"], headers["X-RateLimit-Remaining"]


def error(reply):
    assert reply.headers["Content-Type"] == "application/json"
    return reply.status, reply.json()["code"]


def caller(reply):
    names = {name.lower() for name in FORGED}
    return {name: value for name, value in reply.json()["headers"].items() if name in names}


def test_a_pass_reaches_the_api_whole_and_is_charged_once(proxy, key):
    headers = bearer(key) | FORGED | {"Connection": "X-Tenant-Id", "Origin": "https://a.example"}
    reply = proxy.call("POST /items/a%2Fb?q=1", headers, b"x" * 2_000_000)
    assert (reply.status, passed(proxy, key, reply)) == (200, ("100", "99"))
    assert (reply.json()["line"], reply.json()["read"]) == ("POST /items/a%2Fb?q=1", 2_000_000)
    assert caller(reply) == {"x-tenant-id": key["tenant_id"], "x-key-id": key["id"]}
    assert not [name for name in reply.json()["headers"] if name.startswith("x-tidegate")]
    if proxy.name == "traefik":
        return
    assert reply.headers["RateLimit"] == '"key.1h";r=99;t=3600'
    assert reply.headers["RateLimit-Policy"] == '"key.1h";q=100;w=3600, "tenant.1h";q=500;w=3600'
    assert int(reply.headers["X-RateLimit-Reset"]) > 1_700_000_000
    assert "Retry-After" in reply.headers["Access-Control-Expose-Headers"]
    assert "Retry-After" not in reply.headers


def test_a_chunked_body_and_a_websocket_handshake_are_checked_like_any_request(proxy, key):
    chunked = bearer(key) | {"Content-Type": "application/json"}
    assert passed(proxy, key, proxy.call("POST /", chunked, iter([b"{", b"}"]))) == ("100", "99")
    handshake = bearer(key) | {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert passed(proxy, key, proxy.call("GET /", handshake)) == ("100", "98")


def test_the_apis_own_errors_pass_through_and_are_charged_once(proxy, key):
    for remaining, status in zip((99, 98, 97), (403, 500, 404), strict=True):
        reply = proxy.call("GET /", {"X-API-Key": key["key"], "X-Answer": str(status)})
        assert (reply.status, passed(proxy, key, reply)) == (status, ("100", str(remaining)))
        assert reply.json()["line"] == "GET /"


def test_a_route_limit_holds_in_every_spelling_and_counts_in_usage(proxy, key):
    first = proxy.call("POST /exports/1", bearer(key))
    assert first.status == 200 and (proxy.name == "traefik" or quota(first) == ("1", "0"))
    paths = ["/exports/2", "/EXPORTS/2/", "//exports/2.html", "/a/../%65xports/2", "/exports/a%2Fb"]
    forged = {"X-Forwarded-Uri": "/status", "X-Original-URI": "/status"}
    forged |= {"X-Forwarded-Method": "GET", "X-Tidegate-Refusal": "headers"}
    for path in paths:
        reply = proxy.call(f"POST {path}", bearer(key) | forged, b"{}")
        assert (error(reply), quota(reply)) == ((429, "RATE_LIMITED"), ("1", "0"))
        wait = int(reply.headers["Retry-After"])
        assert reply.json()["details"] == {"scope": "key", "retryAfterSeconds": wait}
    assert passed(proxy, key, proxy.call("GET /", bearer(key))) == ("100", "74")
    own = f"key_id={key['id']}"
    wait_until(lambda: sum(proxy.project.usage(own)) >= 7)  # A read waits only briefly for a flush.
    assert proxy.project.usage(own) == (2, 5)


def test_other_refusals_keep_their_status_body_and_headers(proxy, key):
    missing = proxy.call("GET /a.html")
    assert error(missing) == (401, "API_KEY_MISSING")
    assert "…" in missing.json()["message"]
    assert missing.headers["WWW-Authenticate"] == "Bearer"
    assert error(proxy.call("POST /huge", bearer(key))) == (400, "COST_EXCEEDS_LIMIT")
    large = {"Content-Type": "application/json", "Content-Length": "6000000"}
    if proxy.name != "traefik":  # It doesn't tell Tidegate a body's length.
        assert error(proxy.call("POST /", bearer(key) | large)) == (413, "REQUEST_BODY_TOO_LARGE")
    proxy.project.ok("PATCH", f"/v1/tenants/{key['tenant_id']}", {"disabled": True})
    disabled = proxy.call("GET /", bearer(key))
    assert (error(disabled), quota(disabled)) == ((403, "TENANT_DISABLED"), ("100", "100"))
    assert proxy.call("GET /.tidegate").status in (401, 404)


def test_exempt_routes_and_preflights_need_no_key_and_name_no_caller(proxy):
    preflight = {"Origin": "https://a.example", "Access-Control-Request-Method": "GET"}
    for reply in (proxy.call("GET /status", FORGED), proxy.call("OPTIONS /a", FORGED | preflight)):
        assert (reply.status, caller(reply)) == (200, {})
        assert not [name for name in reply.headers if "ratelimit" in name.lower()]
    assert proxy.call("GET /status/../admin").status == 401


def test_a_client_cannot_describe_its_request_as_another(proxy):
    for target in ("X-Forwarded-Uri", "X-Original-URI", "X-Original-URL"):
        assert error(proxy.call("GET /", {target: "/status"})) == (401, "API_KEY_MISSING")
    assert error(proxy.call("GET /", {"X-Tidegate-Secret": "x"})) == (401, "API_KEY_MISSING")


def test_each_client_has_its_own_address_limit_and_cannot_forge_another(proxy):
    for client in (next(CLIENTS), next(CLIENTS)):
        replies = [
            proxy.call("POST /login", {"X-Forwarded-For": f"192.0.2.{n}"} | FORGED, client=client)
            for n in range(3)
        ]
        assert [reply.status for reply in replies] == [200, 200, 429]
        assert (caller(replies[0]), replies[2].json()["details"]["scope"]) == ({}, "ip")


def test_a_partners_client_is_passed_on_once_it_is_verified(proxy):
    practice = proxy.project.new_tenant()
    proxy.project.ok("PUT", f"/v1/tenants/{practice['id']}/clients/c1")
    headers = bearer(proxy.project.new_key(practice, kind="partner"))
    assert caller(proxy.call("GET /", headers | {"X-Client-Id": "c1"}))["x-client-id"] == "c1"
    assert proxy.call("GET /", headers | {"X-Client-Id": "c2"}).status == 403


def test_nothing_passes_while_tidegate_is_unreachable(name, proxy, key, api_port, tmp_path):
    with Proxy(name, tmp_path, proxy.project, free_port(), api_port) as alone:
        statuses = {"nginx": 503, "caddy": 502, "traefik": 500, "envoy": 503}
        assert alone.call("GET /", bearer(key)).status == statuses[name]
