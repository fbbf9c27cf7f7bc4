"""The logs that nginx and Caddy write give the refusals that the middleware gives."""

import json
import os
import random
import time
from collections import Counter
from http.client import HTTPConnection
from urllib.parse import unquote

import pytest

from tests.middleware.clients import call_wsgi
from tests.support.processes import Service, free_port, program, wait_until
from tidegate import Caller, Policy, wsgi
from tidegate.testing import isolated

POLICY = {
    "default": {"ip": "30/second", "tenant_multiplier": 1, "refund_on": ["5xx"]},
    "plans": {"free": {"limits": "5/second"}, "pro": {"limits": "10/second burst 20"}},
    "routes": {
        "POST /exports/{id}": {"cost": 3, "limits": "8/minute"},
        "GET /café": {"ip": "2/second"},
        "GET /status": {"exempt": True},
    },
}
LINES = ["GET /items?q=a%20b", 'GET /"x"', "POST /exports/7", "GET /caf%C3%A9", "GET /status"]
LINES += ["GET /fail", "POST //exports/8/"]
CALLERS = [("k1", "acme", "free"), ("k 2", "acme", "free"), ('k"3', "globex", "pro"), ()]
HEADERS = ("X-Key", "X-Tenant", "X-Plan")

NGINX = """
daemon off; master_process off; pid FOLDER/pid; error_log stderr warn;
events {}
http {
    client_body_temp_path FOLDER/a; proxy_temp_path FOLDER/b; fastcgi_temp_path FOLDER/c;
    uwsgi_temp_path FOLDER/d; scgi_temp_path FOLDER/e;
    log_format with_callers '$remote_addr - $remote_user [$time_local] "$request" $status '
        '$body_bytes_sent "$http_referer" "$http_user_agent" '
        '"$http_x_key" "$http_x_tenant" plan=$http_x_plan';
    log_format as_json escape=json '{"msec": $msec, "request": "$request", "status": "$status", '
        '"remote_addr": "$remote_addr", "key": "$http_x_key", "tenant": "$http_x_tenant", '
        '"plan": "$http_x_plan"}';
    access_log FOLDER/combined.log combined;
    access_log FOLDER/callers.log with_callers;
    access_log FOLDER/json.log as_json;
    server {
        listen 127.0.0.1:PORT;
        location / { return 200; }
        location /fail { return 500; }
    }
}
"""
CADDY = """
{
    admin off
}
:PORT {
    bind 127.0.0.1
    log {
        output file FOLDER/json.log
    }
    respond /fail 500
    respond 200
}
"""


def send_traffic(folder, config, command):
    """Returns each request that was sent, with the Unix milliseconds that the server logged."""
    port, chance, sent = free_port(), random.Random(7), []
    text = config.replace("FOLDER", str(folder)).replace("PORT", str(port))
    (folder / "config").write_text(text)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TZ": "EST5"}
    with Service([*command, folder / "config"], port, folder / "output", env=env):
        for count in range(1, 301):
            line, peer = chance.choice(LINES), chance.choice(["127.0.0.2", "127.0.0.3"])
            headers = dict(zip(HEADERS, chance.choice(CALLERS), strict=False))
            connection = HTTPConnection("127.0.0.1", port, timeout=60, source_address=(peer, 0))
            connection.request(*line.split(), headers=headers)
            connection.getresponse().read()
            connection.close()
            sent.append((line, headers, peer))
            wait_until(lambda n=count: (folder / "json.log").read_bytes().count(b"\n") == n)
            if count % 100 == 0:  # The server's clock can't be injected, and windows must pass.
                time.sleep(0.6)
    records = map(json.loads, (folder / "json.log").read_text().splitlines())
    times = [int((each.get("msec") or each["ts"]) * 1000 + 0.001) for each in records]
    return list(zip(times, sent, strict=True))


def refused_by_middleware(timeline, *, resolution_ms=1, with_callers=True):
    def app(environ, start_response):
        start_response("500 Failed" if environ["PATH_INFO"] == "/fail" else "200 OK", [])
        return [b""]

    def identify(request):
        key, tenant, plan = map(request.headers.get, HEADERS)
        return Caller(key=key, tenant=tenant, plan=plan) if key and with_callers else None

    limited = wsgi.RateLimitMiddleware(app, policy=Policy.from_dict(POLICY), identify=identify)
    refused, now = Counter(), timeline[0][0] // resolution_ms
    with isolated() as clock:
        for at_ms, (line, headers, peer) in timeline:
            clock.advance((at_ms // resolution_ms - now) * resolution_ms / 1000)
            now = at_ms // resolution_ms
            if call_wsgi(limited, unquote(line.split("?")[0]), headers, peer=peer).status == 429:
                refused[headers.get("X-Key", peer) if with_callers else peer] += 1
    assert 0 < refused.total() < len(timeline)
    return refused


def refused_in(replay, name, options=""):
    report = replay(POLICY, options=f"{replay.folder / name} {options}")
    assert (report["requests"], report["warnings"]) == (300, [])
    return {row["key"] or row["address"]: row["refused"] for row in report["callers"]}


def test_nginx(replay, tmp_path):
    timeline = send_traffic(tmp_path, NGINX, [program("nginx"), "-c"])
    named = "--key-field key --tenant-field tenant --plan-field plan"
    assert refused_in(replay, "json.log", named) == refused_by_middleware(timeline)
    added = "--key-field extra.1 --tenant-field extra.2 --plan-field plan"
    in_seconds = refused_by_middleware(timeline, resolution_ms=1000)
    assert refused_in(replay, "callers.log", added) == in_seconds
    anonymous = refused_by_middleware(timeline, resolution_ms=1000, with_callers=False)
    assert refused_in(replay, "combined.log") == anonymous


@pytest.mark.slow
def test_caddy(replay, tmp_path):
    command = [program("caddy"), "run", "--adapter", "caddyfile", "--config"]
    timeline = send_traffic(tmp_path, CADDY, command)
    roles = ("key", "tenant", "plan")
    options = " ".join(f"--{role}-field request.headers.X-{role}" for role in roles)
    assert refused_in(replay, "json.log", options) == refused_by_middleware(timeline)
