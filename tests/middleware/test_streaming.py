"""Slots under real servers, whose clients hang up and whose workers are killed."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.hosts.test_process_models import PACKAGES
from tests.middleware.test_servers import EXAMPLES, Server
from tests.support.processes import Service, free_port, program, wait_until

HERE = Path(__file__).parent
COMMANDS = {
    "uvicorn": "uvicorn streaming:asgi --port {} --workers 2 --lifespan off "
    "--timeout-graceful-shutdown 1",
    "gunicorn": "gunicorn streaming:wsgi --bind 127.0.0.1:{} --workers 2 --threads 4 --preload "
    "--graceful-timeout 1",
    "uwsgi": "uwsgi_python3 --http-socket 127.0.0.1:{} --module streaming:wsgi --master "
    "--processes 2 --threads 4 --die-on-term --need-app",
}


@contextmanager
def served(name, folder, redis, lease_seconds):
    port = free_port()
    runner, *options = COMMANDS[name].format(port).split()
    command = [program(runner)] if name == "uwsgi" else [sys.executable, "-m", runner]
    env = os.environ | {"COUNTERS_URL": redis.url, "LEASE_SECONDS": str(lease_seconds)}
    env |= {"PYTHONPATH": os.pathsep.join(map(str, [HERE, *PACKAGES[1:]]))}
    env |= {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    with Service([*command, *options], port, folder / "log", env=env, cwd=folder):
        yield port


def open_stream(port, connections):
    """Returns the response, or None if it was refused."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connections.callback(connection.close)
    connection.request("GET", "/")
    response = connections.enter_context(connection.getresponse())
    assert response.status in (200, 429)
    return response if response.status == 200 else None


def slots_in_use(redis):
    seconds, microseconds = redis.call("TIME")
    now = seconds * 1000 + microseconds // 1000
    return redis.call("ZCOUNT", "tg:{default:k:k}:key.concurrent:0:c64", f"({now}", "+inf")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_every_slot_comes_back_when_clients_hang_up_mid_stream(name, tmp_path, redis):
    with served(name, tmp_path, redis, lease_seconds=3_600) as port, ThreadPoolExecutor(6) as pool:
        for _ in range(2):
            with ExitStack() as connections:
                streams = list(filter(None, pool.map(open_stream, [port] * 6, [connections] * 6)))
                assert len(streams) == 2 and all(each.readline() for each in streams)
            wait_until(lambda: slots_in_use(redis) == 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_workers_slots_come_back_within_the_lease(name, tmp_path, redis):
    with served(name, tmp_path, redis, lease_seconds=5) as port, ExitStack() as connections:
        workers = {int(open_stream(port, connections).readline()) for _ in range(2)}
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        wait_until(lambda: slots_in_use(redis) == 0, seconds=20)  # The default lease is longer.
        assert open_stream(port, connections)


def test_the_llm_example_holds_streams_and_tokens(tmp_path, redis):
    with Server("uvicorn", "llm_api:app", EXAMPLES, tmp_path, redis) as server:

        def chat(text, max_tokens, key="free-key", **options):
            body, headers = {"text": text, "max_tokens": max_tokens}, {"X-API-Key": key}
            return server.request("POST", "/chat", json=body, headers=headers, **options)

        assert chat("a", 1, key="wrong").status == 401
        assert [chat("hello there", 990).data for _ in range(3)] == [b"hello there "] * 3
        refused = chat("hello there", 995)
        assert (refused.status, refused.headers["X-RateLimit-Limit"]) == (429, "1000")
        streams = [chat("word " * 5_000, 5_000, "pro-key", preload_content=False) for _ in range(9)]
        assert [each.status for each in streams] == [200] * 8 + [429]
        for each in streams:
            each.close()
        wait_until(lambda: chat("a", 95_000, "pro-key").status == 200)


def test_the_login_example_checks_five_of_fifteen_guesses(tmp_path, redis):
    with Server("gunicorn", "failed_logins:app", EXAMPLES, tmp_path, redis) as server:

        def log_in(password):
            return server.request("POST", "/login", fields={"password": password}).status

        assert [log_in("correct horse") for _ in range(7)] == [200] * 7
        with ThreadPoolExecutor(15) as pool:
            assert sorted(pool.map(log_in, map(str, range(15)))) == [401] * 5 + [429] * 10


@pytest.mark.parametrize(
    ("guide", "example"),
    [("limit-an-llm-api.md", "llm_api.py"), ("count-only-failed-logins.md", "failed_logins.py")],
)
def test_a_guide_shows_its_example_whole(guide, example):
    assert (EXAMPLES / example).read_text() in (EXAMPLES.parent / "docs/guides" / guide).read_text()
