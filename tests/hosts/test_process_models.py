"""The SDK in each kind of worker that real application servers make."""

import os
import subprocess
import sys
import sysconfig
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import trustme
import urllib3

import tidegate
from tests.remote.relay import Relay
from tests.support.processes import Service, free_port, program, wait_until
from tests.support.project import Project, Server, bearer
from tests.support.redis_server import Redis

HERE = Path(__file__).parent
# Debian's uWSGI embeds Debian's Python, which takes its packages from this environment.
PACKAGES = [HERE, Path(tidegate.__file__).parents[1], sysconfig.get_path("purelib")]
UWSGI = "uwsgi_python3 --http-socket 127.0.0.1:{} --module served:with_pid --die-on-term --need-app"
GUNICORN = "gunicorn served:with_pid --bind 127.0.0.1:{} --workers 2"
SERVERS = {
    "uwsgi": f"{UWSGI} --master --processes 2 --enable-threads",
    "uwsgi lazy": f"{UWSGI} --master --processes 2 --enable-threads --lazy-apps",
    "uwsgi threads": f"{UWSGI} --master --processes 2 --threads 4",
    "uwsgi no threads": f"{UWSGI} --master --processes 2",
    **{
        f"gunicorn {kind}{preload}": f"{GUNICORN} --worker-class {kind} {threads}{preload}"
        for kind, threads in (("sync", ""), ("gthread", "--threads 4"), ("gevent", ""))
        for preload in ("", " --preload")
    },
    "gunicorn gevent --preload patched": f"{GUNICORN} --worker-class gevent --preload",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def project(server):
    return Project(server, {"default": {"ip": [], "limits": "100000/minute"}})


@pytest.fixture
def env(project, redis, tmp_path):
    """The gate reaches its server over TLS, which gevent patches too."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Relay(project.server.port, authority.issue_cert("127.0.0.1")) as relay:
        yield os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, PACKAGES)),
            "HOME": str(tmp_path),
            "XDG_RUNTIME_DIR": str(tmp_path),
            "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
            "SERVER_URL": relay.url,
            "REDIS_URL": redis.url,
            "TIDEGATE_SECRET_KEY": project.secret_key,
            "TIDEGATE_PROJECT_ID": project.id,
        }


class Application(Service):
    def __init__(self, name, env, folder):
        port = free_port()
        runner, *options = SERVERS[name].format(port).split()
        command = [sys.executable, "-m", runner] if runner == "gunicorn" else [program(runner)]
        env = env | ({"PATCH_AT_IMPORT": "1"} if name.endswith("patched") else {})
        super().__init__([*command, *options], port, folder / "log", env=env, cwd=folder)

    def get(self, path, key):
        with urllib3.HTTPConnectionPool("127.0.0.1", self.port, timeout=60) as pool:
            return pool.request("GET", path, headers=bearer(key), retries=False)

    def get_many(self, count, path, key):
        with ThreadPoolExecutor(6) as threads:
            return list(threads.map(self.get, [path] * count, [key] * count))

    def wait_until_both_workers_answer(self, status, key):
        seen = {}

        def both_have():
            for reply in self.get_many(6, "/me", key):
                seen[reply.headers.get("X-Pid"), reply.status] = reply.data
            return sum(answered == status for _, answered in seen) == 2

        try:
            wait_until(both_have, seconds=90)
        except AssertionError as error:
            error.add_note(f"The answers, by worker and status: {seen}\n{self.output()}")
            raise


def assert_ten_of_each(results):
    assert [sum(each[gate] for each in results) for gate in ("server", "redis")] == [10, 10]


@pytest.mark.parametrize(
    "name",
    [name if name == "uwsgi" else pytest.param(name, marks=pytest.mark.slow) for name in SERVERS],
)
def test_every_worker_counts_follows_the_feed_and_reports(name, project, env, tmp_path):
    key, revoked = project.new_key(), project.new_key()
    with Application(name, env, tmp_path) as app:
        app.wait_until_both_workers_answer(200, revoked)
        replies = app.get_many(24, "/spend/u1", key)
        assert [reply.status for reply in replies] == [200] * 24, app.output()
        assert_ten_of_each([reply.json() for reply in replies])
        project.ok("DELETE", f"/v1/keys/{revoked['id']}")
        app.wait_until_both_workers_answer(401, revoked)
        # The requests give threads a turn where they have none otherwise.
        usage = partial(project.usage, f"key_id={key['id']}")
        wait_until(lambda: app.get_many(6, "/me", revoked) and usage() == (24, 0))
        app.stop()
    assert "one of several worker processes" in app.output()
    assert "Traceback" not in app.output()
    assert ("--enable-threads, so Tidegate" in app.output()) == (name == "uwsgi no threads")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uwsgi no threads", "gunicorn sync --preload"])
def test_a_worker_whose_threads_were_paused_catches_up_before_it_answers(
    name, project, env, tmp_path
):
    key = project.new_key()
    with Application(name, env, tmp_path) as app:
        app.wait_until_both_workers_answer(200, key)
        app.freeze()
        project.ok("DELETE", f"/v1/keys/{key['id']}")
        time.sleep(2)  # The promise is 2 s, on the clock of another process.
        app.thaw()
        statuses = {reply.status for reply in app.get_many(12, "/me", key)}
    assert statuses == {401} or "has not caught up" in app.output()


@pytest.mark.slow
def test_celerys_prefork_pool(env, tmp_path):
    import celery

    (folder := tmp_path / "broker").mkdir()
    with Redis(folder) as broker:
        command = [sys.executable, "-m", "celery", "--app", "served:tasks", "worker"]
        command += ["--pool", "prefork", "--concurrency", 2, "--max-tasks-per-child", 5]
        env = env | {"BROKER_URL": broker.url, "C_FORCE_ROOT": "1"}
        with (
            Service(command, broker.port, tmp_path / "log", env=env, cwd=tmp_path),
            celery.Celery(broker=broker.url, backend=broker.url, set_as_current=False) as tasks,
        ):
            key = uuid.uuid4().hex
            sent = [tasks.send_task("spend", [key]) for _ in range(24)]
            assert_ten_of_each([each.get(timeout=90) for each in sent])


# OpenSSL holds its locks too briefly for a test to fork then, so a slow look-up stands in for it.
FORK_WHILE_CONNECTING = """
import asyncio, os, signal, socket, sys, threading, time, tidegate

lock, locked, look_up = threading.Lock(), threading.Event(), socket.getaddrinfo

def look_up_with_a_lock(*arguments, **options):
    with lock:
        locked.set()
        time.sleep(0.1)
        return look_up(*arguments, **options)

socket.getaddrinfo = look_up_with_a_lock
gate = tidegate.Gate(os.environ[sys.argv[1]], timeout=20)
if sys.argv[2] == "Gate":
    threading.Thread(target=lambda: gate.check("10/day", key="parent")).start()
else:
    url = os.environ[sys.argv[1]].replace("127.0.0.1", "localhost")
    on_loop = tidegate.AsyncGate(url, timeout=20)
    threading.Thread(target=asyncio.run, args=[on_loop.check("10/day", key="parent")]).start()
locked.wait()
if os.fork() == 0:
    signal.alarm(15)
    os._exit(0 if gate.check("10/day", key="child").metered else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("gate", ["Gate", "AsyncGate"])
@pytest.mark.parametrize("store", ["SERVER_URL", "REDIS_URL"])
def test_a_child_inherits_no_lock_from_a_thread_that_was_connecting(store, gate, env):
    command = [sys.executable, "-c", FORK_WHILE_CONNECTING, store, gate]
    subprocess.run(command, env=env, check=True, timeout=60)


# The fork can end only after the check, which needs a new connection.
CHECK_WHILE_A_FORK_WAITS = """
import os, sys, threading, tidegate
from tidegate._counters import forks

forks._FORK_DELAY_SECONDS = 600
connecting, forking, verdicts = threading.Event(), threading.Event(), []
os.register_at_fork(before=forking.set)

def connect_slowly():
    with forks.delaying_forks():
        connecting.set()
        forking.wait()
        verdicts.append(tidegate.Gate(os.environ["SERVER_URL"], timeout=20).check("9/day", key="k"))

threading.Thread(target=connect_slowly).start()
connecting.wait()
with forks.delaying_forks():  # As if this thread's event loop were connecting too.
    if os.fork() == 0:
        os._exit(0)
sys.exit(0 if verdicts[0].metered else 1)
"""


def test_a_waiting_fork_holds_up_no_check_and_does_not_wait_for_its_own_thread(env):
    command = [sys.executable, "-c", CHECK_WHILE_A_FORK_WAITS]
    subprocess.run(command, env=env, check=True, timeout=60)
