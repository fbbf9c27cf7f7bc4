"""Moving to PostgreSQL, and backups, with the commands that the manual gives."""

import asyncio
import json
import subprocess

import pytest

from tests.operations.deployment import assert_whole, fill
from tests.support.node import Node
from tests.support.postgres_server import postgres_program
from tests.support.processes import program
from tests.support.tidegate_server import run_cli
from tidegate import TidegateError
from tidegate._cli.database import move_to_postgres


@pytest.mark.slow
async def test_a_deployment_moves_to_postgres_whole(tmp_path, clock, postgres, monkeypatch):
    source, target = f"sqlite:///{tmp_path}/data/tidegate.db", postgres.new_database()
    monkeypatch.setenv("TIDEGATE_DATABASE_URL", source)
    with pytest.raises(TidegateError, match="no SQLite database"):
        await asyncio.to_thread(move_to_postgres, target)
    facts = await fill(tmp_path, clock, source)

    async with Node(tmp_path, clock.time, facts["workspace"]):
        while_running = await asyncio.to_thread(run_cli, tmp_path, "move-to-postgres", target)
    assert while_running.returncode == 1 and "Stop every server" in while_running.stderr

    moved = run_cli(tmp_path, "move-to-postgres", target, "--json")
    assert moved.returncode == 0, moved.stderr
    assert {"table": "api_keys", "rows": 4} in json.loads(moved.stdout)
    with pytest.raises(TidegateError, match="holds data already"):
        await asyncio.to_thread(move_to_postgres, target)
    await assert_whole(tmp_path, clock, target, facts)


def test_a_move_that_postgres_refuses_names_the_cause(tmp_path, postgres, monkeypatch):
    (source := tmp_path / "tidegate.db").touch()
    monkeypatch.setenv("TIDEGATE_DATABASE_URL", f"sqlite:///{source}")
    target = postgres.new_database()
    for mistake, cause in (
        ("_typo", "does not exist"),
        ("?sslmode=bogus", "invalid sslmode value"),
        ("?role=pg_monitor", "permission denied"),
    ):
        with pytest.raises(TidegateError, match=f"The move failed: .*{cause}") as raised:
            move_to_postgres(target + mistake)
        assert raised.value.__cause__ is None


@pytest.mark.slow
async def test_a_sqlite_backup_of_a_running_server_restores(tmp_path, clock):
    live, backup = tmp_path / "live.db", tmp_path / "backup.db"
    facts = await fill(tmp_path, clock, f"sqlite:///{live}")
    async with Node(tmp_path, clock.time, facts["workspace"], database_url=f"sqlite:///{live}"):
        subprocess.run([program("sqlite3"), live, f"VACUUM INTO '{backup}'"], check=True)
    await assert_whole(tmp_path / "new", clock, f"sqlite:///{backup}", facts)


@pytest.mark.slow
async def test_a_postgres_dump_restores(tmp_path, clock, postgres):
    live, restored, dump = postgres.new_database(), postgres.new_database(), tmp_path / "dump"
    facts = await fill(tmp_path, clock, live)
    subprocess.run([postgres_program("pg_dump"), "-Fc", "-f", dump, live], check=True)
    restore = [postgres_program("pg_restore"), "--single-transaction", "--no-owner"]
    subprocess.run([*restore, "-d", restored, dump], check=True)
    await assert_whole(tmp_path / "new", clock, restored, facts)
