"""`tidegate key import` and the files that it reads, and support's commands."""

import hashlib

import pytest

from tests.support.cli import run
from tests.support.project import Project, Server
from tidegate import TidegateError
from tidegate._cli import key_import
from tidegate._cli.client import Client
from tidegate._cli.key_file import read_key_file
from tidegate._core.bounds import Range

SECRET = "sk_9f8e7d6c5b4a"
HASH = hashlib.sha256(SECRET.encode()).hexdigest()


def read(text):
    return read_key_file(text.encode())


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f'key,external_id,name\n{SECRET},007,"a, b"\n', 2),
        (f"\ufeffKey;External ID;NAME\r\n\r\n;;\r\n{SECRET};007;a, b\r\n;;\r\n", 4),
        (f"Keys, as of March\t\t\n\n\thash\texternalId\tname\t\n\t{HASH}\t007\ta, b\t\n", 4),
        (f'sep=,\r"key", "external-id", "name", note\r {SECRET}\xa0, 007, "a, b", x', 3),
        (
            f'key,hash,external_id,name,env\n{SECRET},{HASH},007,"a, b",NULL\n'
            "key,hash,external_id,name,env",
            2,
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, line):
    assert read(text)[:2] == ([{"hash": HASH, "external_id": "007", "name": "a, b"}], [line])


@pytest.mark.parametrize(
    ("column", "cells", "first"),
    [
        ("expires_at", ["2031-02-03"], "2031-02-03T00:00:00+00:00"),
        ("expires_at", ["2031-02-03 14:05:06.5+01"], "2031-02-03T13:05:06.500000+00:00"),
        ("expires_at", ["2031/2/3 2:05 PM UTC"], "2031-02-03T14:05:00+00:00"),
        ("expires_at", ["03.02.2031 00:30", "25.12.2031"], "2031-02-03T00:30:00+00:00"),
        ("expires_at", ["2/3/2031 12:30 am", "12/25/2031"], "2031-02-03T00:30:00+00:00"),
        ("expires_at", ["Feb 3, 2031"], "2031-02-03T00:00:00+00:00"),
        ("expires_at", ["Never"], None),
        *(("permissions", [each], ["a", "b:c"]) for each in ("a b:c", "a, b:c", "{a,b:c}")),
        ("permissions", ["['a', 'b:c']"], ["a", "b:c"]),
        ("permissions", ["[]"], []),
        ("metadata", ['{"a": 1}'], {"a": 1}),
    ],
)
def test_a_cell_has_the_value_that_was_meant(column, cells, first):
    rows = "".join(f"k{number}\tc\t{cell}\n" for number, cell in enumerate(cells))
    assert read(f"key\texternal_id\t{column}\n{rows}").keys[0][column] == first


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{SECRET},c\n", "no header row"),
        (f"hash,external_id\n\n{SECRET},c\n", "line 3, hash: must be the SHA-256"),
        (f"key,external_id,expires_at\nk,c,{SECRET}\n", "line 2, expires_at: must be a time"),
        ("key,external_id,expires_at\nk,c,01/02/2031\n", "the day or the month"),
        ("key,external_id,expires_at\nk,c,47900\n", "format the column as dates"),
        ("key,external_id,permissions\nk,c,read,write\n", "line 2: has more cells"),
        ('key,external_id,name\nk,c,"a\nb"\nl,,x\n', "line 4: has no external_id"),
        (f'key,external_id\nk,"c\n{SECRET},d\n', "line 2: is not valid CSV"),
        ("key,external_id\nk,1.23457E+15\n", "a spreadsheet has rounded"),
        (f"key,hash,external_id\nk,{HASH},c\n", "a hash that is not its key's"),
        (f"key,external_id\n{SECRET},c\n{SECRET},d\n", "line 3: has the key of line 2"),
        ("key,external_id,plan\nk,c,a\nl,c,b\n", "line 3: gives its tenant another plan"),
        ("key,external_id,Revoked\n", "column 'revoked', which would be ignored"),
        ("key,external_id,Read only\n", "column 'read_only', which would be ignored"),
        ("key,external_id,Environment\n", "all keys would be live"),
        ("key,external_id,is_test\n", "all keys would be live"),
        ("key,external_id,permissions\nk,c,None\n", "line 2, permissions: is ambiguous"),
        ("key,external_id,permisions\n", "did you mean 'permissions'"),
        ("key,external_id,Key\n", "column key twice"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_no_key_is_shown(text, problem):
    with pytest.raises(TidegateError, match=problem) as caught:
        read(text)
    assert SECRET not in f"{caught.value} {caught.value.details}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def project(server, monkeypatch, tmp_path):
    project = Project(server, {"default": {"caps": {"api_keys": 3}}, "plans": {"pro": {}}})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIDEGATE_URL", server.url)
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", server.workspace["secret_key"])
    monkeypatch.setenv("TIDEGATE_PROJECT_ID", project.id)
    return project


@pytest.mark.slow
def test_an_import_checks_every_batch_first_and_can_be_run_again(project, tmp_path, monkeypatch):
    monkeypatch.setattr(key_import, "KEYS_PER_IMPORT", Range(0, 2))
    good = f"key,external_id,plan,env\n{SECRET},a\nk2,b\nk3,a,PRO\nk4,a\nk2,b\nk5,b,,Test\n"
    file, command = tmp_path / "keys.csv", "key import keys.csv --create-tenants --json"
    for last, problem in (
        ("k6,a", "line 8: its tenant has room for 3 more"),
        ("k6,c,gold", "line 8, plan: 'gold' is not a plan"),
        ("k6,c,,staging", "line 8, env: must be"),
    ):
        file.write_text(good + last)
        with pytest.raises(TidegateError, match=problem):
            run(command)
    file.write_text(good)
    with pytest.raises(TidegateError, match=r"line 2: no tenant .* pass --create-tenants"):
        run("key import keys.csv")
    expected = {"imported": 5, "existing": 1, "tenants_created": 2, "dry_run": True}
    assert (run(f"{command} --dry-run"), run("tenant list --json")) == (expected, [])

    send, bodies = Client.send, []

    def send_until_the_second_batch(self, method, path, **options):
        bodies.append((path, options.get("body", b"")))
        if [sent for sent, _ in bodies].count("/keys/import") == 2:
            raise TidegateError("DATABASE_UNAVAILABLE")
        return send(self, method, path, **options)

    with monkeypatch.context() as patch, pytest.raises(TidegateError, match="DATABASE"):
        patch.setattr(Client, "send", send_until_the_second_batch)
        run(command)
    assert HASH in str(bodies) and SECRET not in str(bodies)
    assert run(command) == {"imported": 3, "existing": 3, "tenants_created": 0, "dry_run": False}
    assert project.verify({"key": SECRET})["plan"] == "pro"


def test_support_resets_and_boosts_by_external_id(project, monkeypatch):
    run("""tenant create Acme --external-id acme --limits 2/day --metadata '{"a": 1}'""")
    key = run("""key create acme --permissions read,write --metadata '{"b": 2}' --json""")
    assert (key["permissions"], project.verify(key)["metadata"]) == (
        ["read", "write"],
        {"a": 1, "b": 2},
    )
    for given, stored in (("[]", []), ("''", None)):
        assert run(f"key update {key['id']} --permissions {given} --json")["permissions"] == stored
    assert run("key create acme --permissions '' --json")["permissions"] == []
    assert "(unrestricted)" in run(f"key show {key['id']}")
    support = project.ok("POST", "/v1/secret-keys", {"role": "support"})["key"]
    monkeypatch.setenv("TIDEGATE_SECRET_KEY", support)

    def left_after(command):
        run(command)
        return [limit["remaining"] for limit in project.verify(key)["verdict"]["limits"]]

    assert left_after(f"key reset {key['id']}") == [1, 8]
    assert left_after("tenant reset acme") == [1, 9]
    assert left_after("tenant boost acme --factor 10 --for '2 hours'") == [18, 98]
    assert left_after("tenant boost acme --end") == [0, 8]
    for options in ("--factor 2", "--for 1h", "--factor 2 --for 1month", "--end --factor 2"):
        with pytest.raises(TidegateError, match="VALIDATION_FAILED"):
            run(f"tenant boost acme {options}")
