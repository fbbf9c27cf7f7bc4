import os

import pytest

from scripts.reference import cli_commands
from tests.support.cli import run
from tests.support.processes import wait_until
from tests.support.tidegate_server import Tidegate, create_workspace
from tidegate import TidegateError
from tidegate._cli.output import progress


def usage(tenant):
    rows = run(f"usage --tenant {tenant} --json")
    return [sum(row[name] for row in rows) for name in ("allowed", "denied")]


def use_units(folder):
    (folder / "tidegate.toml").write_text(
        'units = ["tokens"]\n[default]\nlimits = "5,000 tokens/hour burst 9,000"\n'
    )
    applied = run("policy apply")
    assert "release 0.1 can't enforce all of default.limits" in applied
    assert "25,000 tokens/hour burst 45,000" in run("policy show")
    assert "unlimited" in run("tenant create Ours --limits unlimited")
    assert "means a minute" in run("tenant create Monthly --limits 10000/M")
    trial = """'[{"rate": "5/minute", "shadow": true}, "2 concurrent"]'"""
    assert "5/minute (shadow); 2 concurrent" in run(f"tenant create Trial --limits {trial}")
    run("tenant create Bulk --external-id bulk")
    verify = f"key verify {run('key create bulk --json')['key']} --cost 1 --amount"
    assert "key-tokens.bucket.1h=8000" in run(f"{verify} tokens=1,000")
    with pytest.raises(TidegateError, match="--amount"):
        run(f"{verify} tokens")
    wait_until(lambda: "tokens=1000" in run("usage --tenant bulk"))


@pytest.mark.slow
def test_a_new_user_s_story(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tidegate.toml").write_text(
        '[plans.free]\nlimits = "3/hour"\n[plans.pro]\nlimits = "100/hour"\n'
    )
    workspace = create_workspace(tmp_path)
    monkeypatch.setenv("TIDEGATE_DATA_DIR", str(tmp_path / "data"))

    assert "15/hour" in run("policy check")
    assert "| free | 3/hour | 15/hour |" in run("policy docs tidegate.toml")
    recovered = run("workspace add-key --json")
    assert recovered["workspace_id"] == workspace["workspace_id"]
    with Tidegate(tmp_path) as server:
        monkeypatch.setenv("TIDEGATE_URL", server.url)
        monkeypatch.setenv("TIDEGATE_SECRET_KEY", recovered["secret_key"])
        assert "limits=3/hour" in run("policy apply --dry-run")
        pipe, end = os.pipe()
        with os.fdopen(pipe), os.fdopen(end, "w") as writing:
            writing.write((tmp_path / "tidegate.toml").read_text())
            writing.close()
            assert run(f"policy apply /dev/fd/{pipe} --json")["applied"]
        assert run("policy apply") == "Nothing changes.\n"
        assert run("policy show") == run("policy check")
        assert run("policy docs") == run("policy docs tidegate.toml")
        run("tenant create Acme --plan free --external-id acme --max-keys 1")
        (tmp_path / "dropping.toml").write_text("[plans.pro]")
        for flag in ("--dry-run", ""):
            with pytest.raises(TidegateError, match="CONFLICT: The policy drops plans"):
                run(f"policy apply dropping.toml {flag}")
        key = run("key create acme --json")
        with pytest.raises(TidegateError, match="API_KEY_LIMIT_REACHED"):
            run("key create acme")
        run(f"key verify {key['key']} --cost 3")
        assert "key.1h" in run(f"key verify {key['key']} --cost 1", status=1)
        assert run("tenant update acme --plan pro --json")["plan"] == "pro"
        assert "key.1h=96" in run(f"key verify {key['key']} --cost 1")
        assert "a/b" in run("tenant clients acme --add a/b")
        assert ".." in run("tenant clients acme --add ..")
        assert len(run("tenant clients acme --remove .. --json")) == 1
        for command in ("key list", "run list", "usage --tenant", "tenant delete --yes"):
            with pytest.raises(TidegateError, match="TENANT: is empty"):
                run(f"{command} ''")
        for command in ("tenant create", "tenant show", "tenant clients acme --add"):
            with pytest.raises(TidegateError, match="UTF-8"):
                run(f"{command} " + os.fsdecode(b"caf\xe9"))
        rotated = run(f"key rotate {key['id']} --json")
        assert "API_KEY_EXPIRED" in run(f"key verify {key['key']}", status=1)
        for command in (f"key revoke {key['id']}", "tenant delete acme"):
            with pytest.raises(TidegateError, match="--yes: is needed"):
                run(command)
            assert "[y/N]" in run(command, typed="\n", status=1)
        run(f"key verify {rotated['key']}")
        run(f"key revoke {key['id']}", typed="y\n")
        assert "API_KEY_REVOKED" in run(f"key verify {rotated['key']}", status=1)
        assert "revoked" in run("key list acme")
        wait_until(lambda: sum(usage("acme")) >= 3)  # A read waits only briefly for the flush.
        assert usage("acme") == [2, 1]
        assert "may be short" in run("usage --from 2000-01-01 --step 30d")
        copy = run(f"tenant create Copy --external-id {key['tenant_id']} --json")
        for tenant_id in (key["tenant_id"], copy["id"]):
            assert run(f"tenant delete {key['tenant_id']} --yes --json") == {"deleted": tenant_id}
        assert run("tenant list --json") == []
        use_units(tmp_path)
        head = run("audit verify --json")["head"]
        run(f"audit verify --head {head}")
        run(f"audit verify --head {'0' * 64}", status=1)
        for malformed in ("", head[:-1]):
            with pytest.raises(TidegateError, match="--head: must be 64 hex digits"):
                run(f"audit verify --head '{malformed}'")
    with pytest.raises(TidegateError, match="no answer from"):
        run("tenant list")


def test_every_command_option_and_argument_has_help():
    commands = dict(cli_commands())
    assert len(commands) > 40
    assert [path for path, command in commands.items() if not command.help] == []
    taken = [(path, each) for path, command in commands.items() for each in command.params]
    assert [f"{path} {each.name}" for path, each in taken if not each.help] == []


@pytest.mark.parametrize(
    ("terminal", "total", "is_shown"), [("1", 1_000, True), ("1", 500, False), ("0", 1_000, False)]
)
def test_only_long_work_on_a_terminal_has_a_bar(monkeypatch, capsys, terminal, total, is_shown):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("keys", total, 500) as advance:
        advance(500)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Reading keys" in err and "50%" in err if is_shown else err == ""
