"""What authorize does beyond the middleware: its input, its reservations and its fast lane."""

import base64
import uuid
from datetime import UTC, datetime

import pytest

from tests.authorize.client import Api
from tests.support.clock import YEAR_2100_MS
from tests.support.node import Node
from tests.support.wire import Wire, request
from tidegate._server.hot import lanes
from tidegate._server.hot.authorize import deciding

POLICY = {
    "units": ["tokens", "images"],
    "default": {"limits": "10/hour", "ip": "100/hour"},
    "plans": {
        "llm": {"limits": ["10/hour", "1,000 tokens/hour", "1 concurrent"]},
        "sold": {"quotas": ["1,000 tokens/month"]},
    },
    "routes": {
        "POST /chat": {"amounts": {"tokens": 100, "images": 1}},
        "POST /login": {"ip": "2/hour", "public": True, "refund_on": ["2xx", 404]},
        "POST /pay": {"on_failure": "closed"},
        "GET /status": {"exempt": True},
    },
}


@pytest.fixture
async def api(open_node):
    async with open_node() as node:
        await (api := Api(node)).set_policy(POLICY)
        yield api


def on_redis(tmp_path, clock, redis, **settings):
    return Node(tmp_path, clock.time, redis_url=redis.url, store_timeout_ms=30_000, **settings)


@pytest.mark.shared_node
async def test_a_pass_and_a_refusal_have_the_documented_shape(api):
    key = await api.new_key({"external_id": "cus_1"}, permissions=["read"], metadata={"a": 1})
    passed, refused = await api.authorize("get /items?x=1", key), await api.authorize("GET /items")
    assert passed.pop("headers")["RateLimit"] == '"key.1h";r=9;t=3600'
    caller = {"tenant_id": key["tenant_id"], "key_id": key["id"], "external_id": "cus_1"}
    caller |= {"plan": None, "permissions": ["read"], "metadata": {"a": 1}}
    nothing = {"metered": True, "reservation": None, "refund_on": []}
    assert passed == nothing | {
        "allowed": True,
        "status": None,
        "body": None,
        "caller": caller,
        "outage_ms": 300_000,
    }
    assert refused.pop("headers")["WWW-Authenticate"] == "Bearer"
    assert refused.pop("body")["code"] == "API_KEY_MISSING"
    assert refused == nothing | {"allowed": False, "status": 401, "caller": None, "outage_ms": 0}
    assert (await api.authorize("GET /STATUS"))["status"] == 401
    assert (await api.authorize("GET /", key, env="test"))["status"] == 401


@pytest.mark.shared_node
async def test_bad_input_is_named_and_charges_nothing(api):
    key = await api.new_key()
    for place, fields in [
        ("method", {"method": "GET /"}),
        ("path", {"path": "/" * 70_000}),
        ("client_ip", {"client_ip": "192.0.2.1, 192.0.2.2"}),
        ("client_ip", {"client_ip": 7}),
        ("lease_ms", {"lease_ms": 999}),
        ("amounts.tokens", {"amounts": {"tokens": -1}}),
        ("amounts.toknes", {"amounts": {"toknes": 1}}),
    ]:
        answer = await api.node.call("POST", "/v1/authorize", api.body("GET /", key, **fields))
        assert list(answer.bad_fields) == [place]
    assert "'tokens'" in answer.json["message"]
    elsewhere = api.body("GET /", key, project_id=str(uuid.uuid4()))
    assert (await api.node.call("POST", "/v1/authorize", elsewhere)).error == (404, "NOT_FOUND")
    loose = {"env": None, "lease_ms": 1_000.0, "client_ip": " [2001:db8::1]:443", "other": 1}
    assert (await api.authorize("GET /", key, **loose))["allowed"]
    assert await api.usage() == {"allowed": 1, "units": 1}


@pytest.mark.shared_node
async def test_a_pass_may_be_repeated_only_while_its_key_lasts(api):
    soon = datetime.fromtimestamp(YEAR_2100_MS / 1000 + 90, UTC).isoformat()
    expiring, old = await api.new_key(expires_at=soon), await api.new_key()
    new = await api.node.ok("POST", f"/v1/keys/{old['id']}/rotate", {"grace_seconds": 20})
    asked = [("GET /", expiring), ("GET /", old), ("GET /", new), ("POST /pay", new)]
    outages = [(await api.authorize(*each))["outage_ms"] for each in asked]
    assert outages == [90_000, 20_000, 300_000, 0]


@pytest.mark.shared_node
async def test_the_requests_amounts_replace_or_add_to_the_routes(api):
    key = await api.new_key({"plan": "sold"})
    for line, tokens, left in [("POST /chat", 7, 993), ("GET /", 3, 990), ("GET /", 991, 990)]:
        decision = await api.authorize(line, key, amounts={"tokens": tokens})
        assert (await api.remaining(key))["quota-tokens.month"] == left
    assert (decision["status"], decision["body"]["code"]) == (429, "QUOTA_EXCEEDED")
    assert (await api.usage()).items() >= {"tokens": 10, "images": 1, "denied": 1}.items()


@pytest.mark.shared_node
async def test_a_cancel_gives_back_the_routes_address_limit_and_never_the_default(api):
    for _ in range(3):
        decision = await api.authorize("POST /login")
        assert (decision["refund_on"], decision["caller"]) == (["2xx", 404], None)
        assert await api.adjust("cancel", decision) == {"applied": True, "metered": True}
    assert (await api.authorize("GET /"))["headers"]["X-RateLimit-Remaining"] == "96"
    assert await api.usage() == {"allowed": 3}


@pytest.mark.shared_node
async def test_only_the_whole_string_in_its_own_workspace_ends_a_reservation(api):
    key = await api.new_key({"plan": "llm"})
    token = (await api.authorize("POST /chat", key))["reservation"]
    version, facts, limits = token.split(".")
    other_route = base64.urlsafe_b64decode(facts + "==").replace(b"/chat", b"/chit")
    altered = f"{version}.{base64.urlsafe_b64encode(other_route).decode()}.{limits}"
    stranger = (await api.node.new_workspace()).secret_key

    def cancel(reservation, **options):
        return api.node.call(
            "POST", "/v1/ratelimit/cancel", {"reservation": reservation}, **options
        )

    for answer in (await cancel(altered), await cancel(token, key=stranger)):
        assert answer.json == {"applied": False, "metered": True}
    for broken in (token[:40], token[:-9], f"{token}~", f"{token}é", "a1.", f"{token}~" * 99):
        assert list((await cancel(broken)).bad_fields) == ["reservation"]
    assert await api.usage() == {"allowed": 1, "units": 1, "tokens": 100, "images": 1}
    assert (await cancel(token)).json["applied"]


@pytest.mark.shared_node
async def test_one_bad_call_of_a_batch_fails_alone(api):
    key = await api.new_key()
    good = api.body("GET /", key, kind="authorize")
    assert await api.batch(good) == [{"cold": True}]
    assert (await api.batch(good, wait=True))[0]["allowed"]
    change = {"kind": "change", "step": "settle", "reservation": "x"}
    for padding in ("", "a" * 20_000):  # A large batch is not on the fast lane.
        bad = [good | {"amounts": {"toknes": 1}}, good | {"path": 1}, change, None]
        *errors, last = await api.batch(*bad, good | {"path": f"/{padding}"})
        assert [each["error"]["code"] for each in errors] == ["VALIDATION_FAILED"] * 4
        assert last["allowed"]
    assert await api.usage() == {"allowed": 3, "units": 3}


async def test_any_node_amends_and_ends_a_reservation_once(tmp_path, clock, redis, postgres):
    settings = {"database_url": postgres.new_database()}
    async with (
        on_redis(tmp_path, clock, redis, **settings) as first,
        on_redis(tmp_path, clock, redis, workspace=first.workspace, **settings) as second,
    ):
        one, other = Api(first), Api(second)
        await one.set_policy(POLICY)
        key = await one.new_key({"plan": "llm"})
        decision = await one.authorize("POST /chat", key, lease_ms=1_000)
        assert not (await other.adjust("amend", decision, amounts={"tokens": 1_001}))["allowed"]
        assert (await other.adjust("amend", decision, amounts={"tokens": 600}))["applied"]
        assert (await other.adjust("renew", decision, lease_ms=120_000))["applied"]
        clock.advance(90_000)
        assert (await one.authorize("GET /", key))["status"] == 429
        for api, applied in ((one, True), (other, False)):
            assert (await api.adjust("settle", decision, amounts={"images": 4}))[
                "applied"
            ] is applied
        assert not (await other.adjust("cancel", decision))["applied"]

        refunded = await other.authorize("POST /chat", key)
        await one.adjust("amend", refunded, amounts={"tokens": 300})
        await other.adjust("cancel", refunded)
        left = await one.remaining(key)
        assert (left["key.1h"], left["key-tokens.1h"]) == (9, 400)
        await other.usage()  # This stores what that node has buffered.
        assert await one.usage() == {
            "allowed": 2,
            "units": 1,
            "tokens": 600,
            "images": 4,
            "denied": 1,
            "denied_by key.concurrent": 1,
        }


async def test_usage_is_never_negative_if_a_refund_is_stored_first(api, monkeypatch):
    key = await api.new_key({"plan": "llm"})
    with monkeypatch.context() as patch:  # The request is still in another node's buffer.
        patch.setattr(deciding, "add_to_usage", lambda *_: None)
        decision = await api.authorize("POST /chat", key)
    change = {"kind": "change", "step": "cancel", "denied_by": "key-tokens.1h"}
    await api.batch(change | {"reservation": decision["reservation"]})
    for query in ("", "group_by=key"):
        assert await api.usage(query) == {"denied": 1, "denied_by key-tokens.1h": 1}


@pytest.mark.shared_node
async def test_there_is_a_reservation_only_if_something_can_change(api):
    for plan, line, expected in [
        (None, "GET /", False),
        (None, "POST /chat", False),
        (None, "POST /login", True),
        ("sold", "GET /", True),
        ("llm", "GET /", True),
        ("llm", "GET /status", False),
    ]:
        decision = await api.authorize(line, await api.new_key({"plan": plan}))
        assert (decision["allowed"], bool(decision["reservation"])) == (True, expected)


async def test_a_warm_request_runs_no_sql_and_no_asgi(tmp_path, clock, redis, monkeypatch):
    async with on_redis(tmp_path, clock, redis) as node, Wire(node.port) as wire:
        await (api := Api(node)).set_policy(POLICY)
        key, secret = await api.new_key({"plan": "llm"}), node.workspace.secret_key
        await api.adjust("cancel", await api.authorize("POST /chat", key))
        body = api.body("POST /chat", key)
        # The query keeps a request off the fast lane.
        slow = await wire.exchange(request(secret, body, "/v1/authorize?asgi"))
        await api.adjust("cancel", slow.json)

        monkeypatch.delattr(lanes, "read_body")
        with node.recording_sql() as statements:
            fast = await wire.exchange(request(secret, body, "/v1/authorize"))
            assert (await api.adjust("settle", fast.json))["applied"]
            assert (await api.batch(body | {"kind": "authorize"}))[0]["allowed"]
        assert statements == []
        assert fast.json | {"reservation": ""} == slow.json | {"reservation": ""}


async def test_keys_are_still_judged_when_the_counter_store_has_failed(tmp_path, clock, redis):
    async with on_redis(tmp_path, clock, redis) as node:
        await (api := Api(node)).set_policy(POLICY)
        key = await api.new_key({"plan": "llm"})
        held = await api.authorize("POST /chat", key)
        redis.kill()
        passed = await api.authorize("POST /chat", key)
        assert (passed["allowed"], passed["metered"], passed["reservation"]) == (True, False, None)
        assert (await api.authorize("POST /pay", key))["body"]["code"] == "LIMITER_UNAVAILABLE"
        assert (await api.authorize("GET /", {"key": "guess"}))["status"] == 401
        (closed,) = await api.batch(api.body("GET /", key, kind="authorize"), on_failure="closed")
        assert closed["status"] == 503
        login = api.body("POST /login", kind="authorize")
        local = [(await api.batch(login, on_failure="local"))[0] for _ in range(3)]
        assert [(each["status"], each["metered"]) for each in local] == [
            (None, False),
            (None, False),
            (429, False),
        ]
        assert await api.adjust("settle", held) == {"applied": False, "metered": False}
