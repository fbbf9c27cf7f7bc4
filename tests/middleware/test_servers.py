"""The middleware and the examples in real uvicorn and gunicorn, counting on Redis."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3
from playwright.async_api import async_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import CHROMIUM
from tests.support.processes import Service, free_port, program, wait_until
from tests.support.redis_server import Redis

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


class Server(Service):
    def __init__(self, runner, app, source, folder, redis):
        port = free_port()
        options = {
            "uvicorn": ["--port", port, "--no-proxy-headers", "--lifespan", "on"],
            "gunicorn": ["--bind", f"127.0.0.1:{port}", "--preload", "--workers", 3],
        }
        env = os.environ | {"COUNTERS_URL": redis.url, "PYTHONPATH": str(source)}
        env |= {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        command = [sys.executable, "-m", runner, app, *options[runner]]
        super().__init__(command, port, folder / "log", env=env, cwd=folder)
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"

    def request(self, method, path, retries=False, **options):
        with urllib3.HTTPConnectionPool("127.0.0.1", self.port, timeout=60) as pool:
            return pool.request(method, path, retries=retries, **options)


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(autouse=True)
def fresh_counters(shared_redis):
    shared_redis.call("FLUSHALL")


@pytest.fixture(scope="module")
def uvicorn(shared_redis, tmp_path_factory):
    with Server("uvicorn", "served:asgi", HERE, tmp_path_factory.mktemp("a"), shared_redis) as up:
        yield up


@pytest.fixture(scope="module")
def gunicorn(shared_redis, tmp_path_factory):
    with Server("gunicorn", "served:wsgi", HERE, tmp_path_factory.mktemp("w"), shared_redis) as up:
        yield up


@pytest.fixture(params=["uvicorn", "gunicorn"])
def server(request):
    return request.getfixturevalue(request.param)


def test_exactly_the_limit_passes(server):
    with ThreadPoolExecutor(10) as threads:
        statuses = threads.map(lambda _: server.request("GET", "/daily").status, range(20))
    assert sorted(statuses) == [200] * 5 + [429] * 15


def test_no_spelling_of_a_path_escapes(server):
    paths = ["/items/1", "/items/2", "/%69tems/3?x=1", "/items%2F4", "/items//5/"]
    assert [server.request("GET", path).status for path in paths] == [200] + [429] * 4


def test_urllib3_waits_once_and_passes(server):
    retry = urllib3.Retry(total=1)
    replies = (server.request("GET", "/paced", retry) for _ in range(100))
    retried = next(reply for reply in replies if reply.retries.history)
    assert (retried.retries.history[0].status, retried.status) == (429, 200)


def test_a_stream_is_not_buffered(server):
    reply = server.request("GET", "/stream", preload_content=False)
    assert reply.headers.getlist("X-RateLimit-Remaining") == ["999"]
    for chunk in range(10):
        assert reply.read(1) == str(chunk).encode()
        (server.folder / f"read-{chunk}").touch()
    assert reply.read() == b""
    reply.close()


def test_a_chunked_json_body_is_counted(server):
    def post(size):
        chunks = iter([bytes(size - 1), bytes(1)])
        return server.request(
            "POST", "/x", body=chunks, headers={"Content-Type": "application/json"}
        )

    assert post(1000).json() == {"read": 1000}
    assert post(1001).json()["details"] == {"maxBytes": 1000}


def test_a_websocket_handshake_is_limited(uvicorn):
    url = f"ws://127.0.0.1:{uvicorn.port}/socket"
    with connect(url, proxy=None, open_timeout=60) as socket:
        assert socket.response.headers["X-RateLimit-Remaining"] == "0"
        socket.send("hello")
        assert socket.recv() == "hello"
    with pytest.raises(InvalidStatus) as refused, connect(url, proxy=None, open_timeout=60):
        pass
    assert refused.value.response.status_code == 429
    assert b"RATE_LIMITED" in refused.value.response.body


def test_a_frozen_redis_does_not_block_an_exempt_route(uvicorn, shared_redis):
    uvicorn.request("GET", "/warm")
    with ThreadPoolExecutor(1) as threads:
        shared_redis.freeze()
        try:
            waiting = threads.submit(uvicorn.request, "GET", "/limited")
            wait_until(lambda: has_unread_bytes(shared_redis.port))
            reply = uvicorn.request("GET", "/status")
            assert (reply.status, waiting.done()) == (200, False)
            assert "X-RateLimit-Limit" not in reply.headers
        finally:
            shared_redis.thaw()
        assert waiting.result().status == 200


def has_unread_bytes(port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return any(row[1].endswith(f":{port:04X}") and int(row[4][-8:], 16) > 1 for row in rows)


async def test_preflights_are_free_and_a_browser_can_read_the_429(uvicorn):
    script = """async ([url, header]) => {
        const reply = await fetch(url, {headers: {[header]: "1"}});
        const read = name => reply.headers.get(name);
        return [reply.status, read("X-RateLimit-Remaining"), read("Retry-After") !== null];
    }"""
    # `open_page` intercepts requests, and Playwright then answers preflights itself.
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program(CHROMIUM),
            args=[loopback_only, "--disable-background-networking", "--disable-component-update"],
        )
        page = await browser.new_page()
        await page.goto(f"http://localhost:{uvicorn.port}/status")
        # A new header's name makes the browser send a new preflight.
        seen = [await page.evaluate(script, [f"{uvicorn.url}/browser", h]) for h in ("X-A", "X-B")]
        await browser.close()
    assert seen == [[200, "0", False], [429, "0", True]]
    assert uvicorn.output().count('"OPTIONS /browser HTTP/1.1" 200') == 2


@pytest.mark.parametrize(
    ("runner", "name"), [("uvicorn", "fastapi"), ("gunicorn", "flask"), ("gunicorn", "django")]
)
def test_the_example(runner, name, tmp_path, shared_redis):
    with Server(runner, f"{name}_app:app", EXAMPLES, tmp_path, shared_redis) as server:
        assert [server.request("POST", "/login").status for _ in range(6)] == [200] * 5 + [429]
        key = {"X-API-Key": "demo-key"}
        exports = [server.request("POST", f"/exports/{n}", headers=key) for n in range(4)]
        assert exports[0].json() == {"export": 0, "tenant": "acme"}
        assert exports[3].json()["details"]["scope"] == "key"
        missing = server.request("GET", "/absent", headers=key)
        assert (missing.status, missing.headers["X-RateLimit-Remaining"]) == (404, "424")
        assert "X-RateLimit-Limit" not in server.request("GET", "/status").headers
