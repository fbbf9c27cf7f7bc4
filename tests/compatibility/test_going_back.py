"""Upgrading a real release 0.1 in place, and both of the upgrade guide's ways back."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import released
from tests.support.postgres_server import postgres_program
from tests.support.project import Project
from tests.support.tidegate_server import environment, run_cli

pytestmark = pytest.mark.slow

GUIDE = (Path(__file__).parents[2] / "docs/upgrade.md").read_text()
POLICY = {"default": {"limits": "10/day"}}


def left(project, key):
    return project.verify(key)["verdict"]["limits"][0]["remaining"]


def restart(server, env):
    assert server.stop() == 0
    server.popen["env"] = env
    server.start()


def test_an_embedded_servers_folder_is_upgraded_and_its_copy_goes_back(tmp_path):
    with released.Server(tmp_path) as server:
        old, project = server.popen["env"], Project(server, POLICY)
        key = project.new_key()
        assert [left(project, key) for _ in range(2)] == [9, 8]
        assert server.stop() == 0
        shutil.copytree(tmp_path / "data", tmp_path / "copy")

        server.popen["env"] = environment(tmp_path)
        server.start()
        assert left(project, key) == 7
        assert project.usage("")[0] >= 2
        assert left(project, project.new_key()) == 9
        assert server.ok("GET", "/v1/audit/verify")["ok"]
        assert server.stop() == 0

        with pytest.raises(AssertionError, match="from a newer release"):
            released.cli(tmp_path, "migrate")
        shutil.rmtree(tmp_path / "data")
        (tmp_path / "copy").rename(tmp_path / "data")
        server.popen["env"] = old
        server.start()
        assert left(project, key) == 7


def test_old_nodes_start_again_on_a_migrated_database_or_on_its_backup(tmp_path, postgres, redis):
    url, dump = postgres.new_database(), tmp_path / "backup.dump"
    settings = {"database_url": url, "redis_url": redis.url, "store_timeout_ms": 30_000}
    name, (back, forward) = (
        url.rpartition("/")[2],
        re.findall("UPDATE alembic_version [^`]*", GUIDE),
    )
    with released.Server(tmp_path, **settings) as server:
        old, new = server.popen["env"], environment(tmp_path, **settings)
        project = Project(server, POLICY)
        key = project.new_key()
        assert left(project, key) == 9
        subprocess.run([postgres_program("pg_dump"), "-Fc", "-f", dump, url], check=True)
        restart(server, new)
        later = project.new_key()
        assert (left(project, key), left(project, later)) == (8, 9)

        postgres.sql(back, name)
        restart(server, old)
        assert (left(project, key), left(project, later)) == (7, 8)
        latest = project.new_key()
        assert run_cli(tmp_path, "migrate", **settings).returncode == 1

        postgres.sql(forward, name)
        assert run_cli(tmp_path, "migrate", **settings).returncode == 0
        restart(server, new)
        assert [left(project, each) for each in (key, later, latest)] == [6, 7, 9]
        assert server.ok("GET", "/v1/audit/verify")["ok"]

        restored = postgres.new_database()
        restore = [postgres_program("pg_restore"), "--single-transaction", "--no-owner"]
        subprocess.run([*restore, "-d", restored, dump], check=True)
        restart(server, old | {"TIDEGATE_DATABASE_URL": restored})
        assert left(project, key) == 5
        assert not project.verify(later)["valid"]
