"""Importing another system's keys, and what they can then do."""

import base64
import hashlib

import pytest

from tests.support.processes import eventually
from tidegate._core.credentials import new_key
from tidegate._core.key_hashes import read_key_hash

OLD = "Zx81kQ2p.8fJ2mN0qLw7TtV4cYb6RrH3sD9uE1aGz"
SHORT, LONG = hashlib.sha256(OLD.encode()).digest(), hashlib.sha512(OLD.encode()).digest()


def row(key, tenant="cus_1", algorithm="sha512", **fields):
    return {
        "hash": hashlib.new(algorithm, key.encode()).hexdigest(),
        "external_id": tenant,
    } | fields


def send(node, *keys, path="", **options):
    body = {"project_id": node.workspace.project_id, "keys": keys, "create_tenants": True}
    return node.call("POST", f"/v1/keys/import{path}", body | options)


async def code(node, key, **fields):
    return (await node.verify({"key": key}, **fields))["code"]


async def listed(node, query=""):
    return (await node.ok("GET", f"/v1/keys?{query}"))["data"]


@pytest.mark.parametrize("digest", [SHORT, LONG])
def test_a_hash_is_read_however_it_is_written(digest):
    bits, plain = len(digest) * 8, base64.b64encode(digest).decode()
    url_safe = base64.urlsafe_b64encode(digest).decode().rstrip("=")
    for text in (digest.hex(), digest.hex().upper(), plain, url_safe):
        for prefix in ("", f"sha{bits}$$", f"SHA-{bits}:", f"{{SHA{bits}}}", f"sha{bits}-"):
            assert read_key_hash(f" {prefix}{text}\n") == digest
    assert read_key_hash(rf"\x{digest.hex()}") == read_key_hash(f"0x{digest.hex()}") == digest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OLD, "SHA-256 or SHA-512"),
        (SHORT.hex()[:40], "SHA-256 or SHA-512"),
        (f"sha3-256:{SHORT.hex()}", "SHA-256 or SHA-512"),
        (f"sha512$${SHORT.hex()}", "has 256 bits"),
        (f"sha256$salt${SHORT.hex()}", "salted"),
        ("pbkdf2_sha256$600000$salt$abc=", "salted"),
    ],
)
def test_any_other_hash_is_refused_without_being_repeated(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read_key_hash(text)
    assert text not in str(caught.value)


@pytest.mark.shared_node
async def test_an_imported_key_works_at_once_and_only_in_its_env_and_project(node):
    moved = new_key("tg_live_")  # From another installation of Tidegate.
    keys = {OLD: "sha512", "clé 2": "sha256", moved: "sha256"}
    assert {await code(node, key) for key in keys} == {"API_KEY_INVALID"}
    rows = [row(key, algorithm=name, plan="Trial") for key, name in keys.items()]
    answer = await send(node, *rows, row("t", env="test", permissions=["read"], name="CI"))
    assert (answer.status, answer.json) == (200, {"imported": 4, "existing": 0})
    for key in keys:
        found = await node.verify({"key": key})
        assert (found["valid"], found["external_id"], found["plan"]) == (True, "cus_1", "trial")
        assert await code(node, key, env="test") == "API_KEY_INVALID"
    assert (await node.verify({"key": "t"}, env="test"))["permissions"] == ["read"]
    assert await code(node, "t") == await code(node, LONG.hex()) == "API_KEY_INVALID"
    assert [(k["imported"], k["name"]) for k in await listed(node)][2:] == [
        (True, None),
        (True, "CI"),
    ]

    second = (await node.ok("POST", "/v1/projects", {"name": "b"}))["id"]
    assert await code(node, OLD, project_id=second) == "API_KEY_INVALID"
    assert (await send(node, row(OLD, "cus_2"), project_id=second)).json["imported"] == 1
    assert (await node.verify({"key": OLD}, project_id=second))["external_id"] == "cus_2"
    assert (await node.verify({"key": OLD}))["external_id"] == "cus_1"


@pytest.mark.shared_node
async def test_importing_again_revives_nothing(node):
    own = await node.new_key(await node.new_tenant(external_id="cus_1"), permissions=[])
    rows = [row("rotated"), row("revoked"), row(own["key"], algorithm="sha256")]
    assert (await send(node, *rows, rows[0])).json == {"imported": 2, "existing": 2}
    _, rotated, revoked = await listed(node)
    fresh = await node.ok("POST", f"/v1/keys/{rotated['id']}/rotate", {"grace_seconds": 60})
    assert [await code(node, "rotated"), await code(node, fresh["key"])] == [None, None]
    assert (await node.ok("POST", f"/v1/keys/{rotated['id']}/rotate"))["imported"]
    for key in (revoked, own):
        await node.ok("DELETE", f"/v1/keys/{key['id']}")
    assert (await send(node, *rows)).json == {"imported": 0, "existing": 3}
    codes = [await code(node, key) for key in ("rotated", "revoked", own["key"])]
    assert codes == ["API_KEY_INVALID", "API_KEY_REVOKED", "API_KEY_REVOKED"]
    # The server can't tell that another kind of hash is of the same key, until the key is used.
    assert (await send(node, row("revoked", algorithm="sha256"))).json["imported"] == 1
    assert await code(node, "revoked") == "API_KEY_REVOKED"


@pytest.mark.shared_node
async def test_a_batch_is_all_or_none_and_its_dry_run_fails_alike(node):
    small = await node.new_tenant(external_id="small", caps={"api_keys": 2})
    await send(node, row("held", "small"))
    before, expired = await node.ok("GET", "/v1/audit/verify"), "2001-01-01T00:00:00Z"
    for bad, error in (
        ([row("held", "other")], (409, "CONFLICT")),
        ([row("held", "small", env="test")], (409, "CONFLICT")),
        ([row("b", "small"), row("b", "other")], (409, "CONFLICT")),
        ([row("b", "small"), row("c", "small")], (409, "API_KEY_LIMIT_REACHED")),
        ([row(f"k{n}") for n in range(25)], (409, "API_KEY_LIMIT_REACHED")),
        ([row("b", None, tenant_id=node.workspace.project_id)], (404, "NOT_FOUND")),
        ([row("b", "other", tenant_id=small["id"])], (400, "VALIDATION_FAILED")),
        ([row("b", "other", plan="gold")], (400, "VALIDATION_FAILED")),
        ([row("b", None)], (400, "VALIDATION_FAILED")),
        ([row("b") | {"hash": 7}], (400, "VALIDATION_FAILED")),
    ):
        for path in ("", "/dry-run"):
            answer = await send(node, row("fine"), *bad, path=path)
            assert answer.error == error, bad
            assert answer.json["message"].startswith(f"keys.{len(bad)}")
    assert (await send(node, row("fine"), create_tenants=False)).error == (404, "NOT_FOUND")
    assert "keys" in (await send(node, *[row("fine")] * 1_001)).bad_fields
    fits = [row("b", "small"), row("c", "small", expires_at=expired), row("d")]
    rooms = (await send(node, *fits, path="/dry-run")).json["tenants"]
    assert [(r["tenant_id"], r["needed"], r["free"]) for r in rooms] == [
        (small["id"], 1, 1),
        (None, 1, 25),
    ]
    assert await node.ok("GET", "/v1/audit/verify") == before
    assert (len(await listed(node)), len((await node.ok("GET", "/v1/tenants"))["data"])) == (1, 1)
    assert (await send(node, *fits)).json["imported"] == 3
    assert await code(node, "c") == "API_KEY_EXPIRED"
    entry = (await node.ok("GET", "/v1/audit"))["data"][-1]
    assert (entry["action"], entry["details"]["tenants_created"]) == ("keys.imported", 1)


async def test_another_node_learns_of_a_key_that_it_has_refused(node, other):
    await send(node, row("first"))
    assert [await code(other, "first"), await code(other, OLD)] == [None, "API_KEY_INVALID"]
    await send(node, row(OLD))

    async def works():
        return await code(other, OLD) is None

    await eventually(works)
    with other.recording_sql() as statements:
        assert [await code(other, f"guess {n}") for n in range(50)] == ["API_KEY_INVALID"] * 50
    assert len([each for each in statements if "api_keys" in each]) <= 5


@pytest.mark.shared_node
async def test_forward_auth_reads_an_imported_key_from_each_place_and_checks_permissions(node):
    project_id = node.workspace.project_id
    policy = {"routes": {"POST /orders": {"requires": ["write"]}}}
    await node.ok("PUT", f"/v1/projects/{project_id}/policy", policy)
    await send(
        node, row(OLD), row("reader", permissions=["read"]), row("clé", permissions=["write"])
    )

    async def ask(headers, path="/orders", secret=node.workspace.secret_key):
        sent = {"X-Tidegate-Secret": secret, "X-Forwarded-Uri": path} | headers
        answer = await node.call("POST", f"/v1/forward-auth/{project_id}", key=None, headers=sent)
        return answer.json["code"] if answer.body else None

    for scheme in ("Bearer", "Api-Key", "token"):
        assert await ask({"Authorization": f"{scheme} {OLD}"}) is None
        assert await ask({"Authorization": f"{scheme} mine", "X-API-Key": "clé"}) is None
    assert await ask({"Authorization": f"Basic {OLD}"}) == "API_KEY_MISSING"
    for path in (
        "/orders",
        "/Orders/",
        "/a/..%2Forders",
        "/orders;x",
        "/%256frders",
        "/orders.xml",
    ):
        assert await ask({"X-API-Key": "reader"}, path) == "PERMISSION_DENIED"
    assert await ask({"X-API-Key": "reader"}, "/other") is None
    for role in ("support", "portal"):
        secret = (await node.ok("POST", "/v1/secret-keys", {"role": role}))["key"]
        assert await ask({"X-API-Key": OLD}, secret=secret) == "FORBIDDEN"
