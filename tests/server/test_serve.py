"""The installed command, used as a new user would."""

import json
import os
import pty
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from tests.support.checks import check_body, wire_limit
from tests.support.processes import free_port, wait_until
from tests.support.tidegate_server import TIDEGATE, Tidegate, environment, run_cli
from tidegate import TidegateError
from tidegate._server.settings import load_settings


def curl_line(output):
    found = re.search(r"^curl .*'(?=\r?\n)", output, re.MULTILINE)
    return found and found[0]


def run_line(line):
    verdict = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
    return verdict["limits"][0]["remaining"]


@pytest.mark.slow
def test_the_printed_line_works_and_usage_survives_restarts(tmp_path):
    folder = tmp_path / "it's a folder"
    folder.mkdir()
    counters, key_file = folder / "data/counters.bin", folder / "data/secret-key"
    with Tidegate(folder) as server:
        line = wait_until(lambda: curl_line(server.output())).replace("60000", "2678400000")
        assert run_line(line) == 4
        for private in (key_file, folder / "data/tidegate.db"):
            assert stat.S_IMODE(private.stat().st_mode) == 0o600

        rival = run_cli(folder, "serve", "--port", free_port())
        assert rival.returncode == 1 and "Another Tidegate server" in rival.stderr

        wait_until(counters.exists)
        server.kill()
        server.start()
        assert run_line(line) == 3
        assert server.stop() == 0
        server.start()
        assert run_line(line) == 2
        server.stop()

        counters.write_bytes(counters.read_bytes()[:-5])
        server.start()
        assert run_line(line) == 4
        assert "damaged" in server.output() and "Traceback" not in server.output()
    key = key_file.read_bytes().strip()
    assert [f for f in folder.rglob("*") if f.is_file() and key in f.read_bytes()] == [key_file]


@pytest.mark.slow
def test_on_a_terminal_the_key_is_printed_and_not_kept(tmp_path):
    ours, theirs = pty.openpty()
    command = [TIDEGATE, "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=theirs, env=environment(tmp_path)) as server:
        os.close(theirs)
        try:
            output = ""
            while not curl_line(output):
                output += os.read(ours, 4096).decode()
            assert "Bearer krsk_" in curl_line(output)
            assert run_line(curl_line(output)) == 4
        finally:
            server.terminate()
            os.close(ours)
    assert not (tmp_path / "data/secret-key").exists()


@pytest.mark.slow
def test_workers_on_redis_admit_exactly_the_limit(tmp_path, redis, database_url):
    settings = {"database_url": database_url, "redis_url": redis.url, "store_timeout_ms": 10_000}
    made = json.loads(run_cli(tmp_path, "workspace", "create", "a", "--json", **settings).stdout)
    assert list(made) == ["workspace_id", "project_id", "secret_key"]
    headers = {"Authorization": f"Bearer {made['secret_key']}", "Connection": "close"}
    body = check_body(limits=[wire_limit(limit=50, window_ms=3_600_000)])
    with (
        Tidegate(tmp_path, "--workers", 2, **settings) as server,
        urllib3.PoolManager(maxsize=20, headers=headers, retries=False) as http,
        ThreadPoolExecutor(20) as pool,
    ):
        url = f"{server.url}/v1/ratelimit/check"
        verdicts = list(pool.map(lambda _: http.request("POST", url, json=body).json(), range(200)))
        assert server.stop() == 0
    assert sum(verdict["allowed"] for verdict in verdicts) == 50


@pytest.mark.parametrize("command", ["tenant", "key", "policy", "webhook", "run", "usage"])
def test_a_client_command_does_not_import_the_server(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = run_cli(tmp_path, command, "--help")
    assert f"tidegate {command}" in done.stdout
    imported = set(done.stderr.split())
    assert "typer" in imported and not imported & {"fastapi", "sqlalchemy"}


@pytest.mark.slow
def test_migrate_reports_the_versions(tmp_path):
    first, second = (json.loads(run_cli(tmp_path, "migrate", "--json").stdout) for _ in range(2))
    assert first["previous_version"] is None
    assert second["previous_version"] == second["version"] == first["version"]


@pytest.mark.slow
def test_start_up_stops_with_a_message_that_names_the_cause(tmp_path, redis):
    (tmp_path / "file").touch()
    no_database = f"postgres://u:hunter2@127.0.0.1:{free_port()}/x"
    for options, settings, named in [
        (["--workers", 2], {}, "TIDEGATE_REDIS_URL"),
        (["--port", redis.port], {}, f"127.0.0.1:{redis.port}"),
        ([], {"on_failure": "ajar"}, "TIDEGATE_ON_FAILURE"),
        ([], {"data_dir": tmp_path / "file"}, "TIDEGATE_DATA_DIR"),
        ([], {"database_url": no_database}, "TIDEGATE_DATABASE_URL"),
    ]:
        done = run_cli(tmp_path, "serve", "--port", 0, *options, **settings)
        assert done.returncode == 1 and named in done.stderr
        assert "Traceback" not in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TIDEGATE_STORE_TIMEOUT_MS", "0"),
        ("TIDEGATE_HOT_AUTH_CACHE_MS", "5s"),
        ("KEYRING_HOT_AUTH_CACHE_MS", "-1"),
        ("TIDEGATE_REDIS_URL", "memory://"),
        ("TIDEGATE_REDIS_URL", "redis://:hunter2@127.0.0.1:port"),
        ("TIDEGATE_DATABASE_URL", "mysql://u:hunter2@127.0.0.1/x"),
        ("TIDEGATE_DATABASE_URL", "postgresql://u:hunter2/x@127.0.0.1/x"),
        ("TIDEGATE_TRUSTED_PROXIES", "127.0.0.1, proxy"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(TidegateError) as caught:
        load_settings()
    assert list(caught.value.details["fieldErrors"]) == [name]
    assert "hunter2" not in str(caught.value)


def test_settings_as_people_type_them(monkeypatch):
    monkeypatch.setenv("KEYRING_HOT_AUTH_CACHE_MS", " 250 ")
    monkeypatch.setenv("TIDEGATE_ON_FAILURE", "Closed\r")
    monkeypatch.setenv("TIDEGATE_REDIS_URL", "")
    settings = load_settings()
    assert (settings.hot_auth_cache_ms, settings.on_failure) == (250, "closed")
    assert settings.redis_url is None
