"""`requires`, `ip_exempt` and `ip_counts`, through both the ASGI and the WSGI middleware."""

import pytest

from tests.middleware.clients import statuses
from tests.middleware.test_enforcement import ACME, serve  # noqa: F401
from tests.support.processes import free_port
from tidegate import Caller, Gate, Policy, TidegateError
from tidegate._core.feed import FeedPage
from tidegate._core.feed_for_0_1 import page_for_0_1
from tidegate._core.policy.warnings import policy_warnings

# ruff: noqa: F811

ROUTES = {
    "* /admin/{rest:path}": {"requires": ["admin"]},
    "POST /admin/users/{id:int}": {"requires": ["write"], "limits": "5/hour"},
    "GET /admin/status": {"public": True},
    "GET /admin/ping": {"exempt": True},
    "GET /orders": {"requires": "read"},
    "GET /orders.pdf": {"public": True},
    "GET /health": {"exempt": True},
}


def holder(request):
    held = request.headers.get("x-holds")
    if held == "wrong":
        raise TidegateError("API_KEY_INVALID")
    return None if held is None else Caller(key="k", permissions=held.split() or None)


def test_a_request_needs_the_permissions_of_every_route_that_matches(serve):
    call = serve({"limits": "10/hour"}, ROUTES, identify=holder)
    for held, missing in (("", ["admin", "write"]), ("write", ["admin"]), ("admin x", ["write"])):
        reply = call("POST /admin/users/7", {"X-Holds": held})
        assert (reply.status, reply.json()["code"]) == (403, "PERMISSION_DENIED")
        assert (reply.json()["details"], reply.quota[0] - reply.quota[1]) == (
            {"missing": missing},
            0,
        )
    assert call("POST /admin/users/7", {"X-Holds": "write admin"}).quota == (5, 4)
    assert statuses(call, "GET /orders", "GET /admin/status", "GET /admin/ping") == [401] * 3
    assert statuses(call, "GET /health", "GET /orders.pdf", "POST /orders", "GET /x") == [200] * 4


@pytest.mark.parametrize(
    "line",
    [
        *("HEAD /orders", "GET /orders/", "GET //orders", "GET /x/../orders", "GET /./orders"),
        *("GET /orders\n", "GET /ORDERS", "GET /orders.json", "GET /orders;v=1", "GET /%6frders"),
        *("GET /health/../orders", "GET /admin", "GET /admin/../health", "get /orders"),
    ],
)
def test_no_spelling_evades_a_permission(serve, line):
    call = serve(None, ROUTES, identify=holder)
    assert call(line, {"X-Holds": "write"}).status == 403
    assert call(line, {"X-Holds": "read admin"}).status == 200


def test_a_path_too_long_to_respell_needs_every_permission(serve):
    call, held = serve(None, ROUTES, identify=holder), {"X-Holds": "read"}
    assert call("GET /" + "x." * 2_047, held).status == 200
    assert call("GET /" + "x." * 2_048, held).json()["details"] == {"missing": ["admin", "write"]}


def test_a_failed_store_grants_nothing(serve):
    with Gate(f"redis://127.0.0.1:{free_port()}") as gate:
        call = serve(None, ROUTES, identify=holder, gate=gate)
        assert [call("GET /orders", {"X-Holds": held}).status for held in ("x", "read")] == [
            403,
            200,
        ]


@pytest.mark.parametrize("permissions", ["read", [1], {"read": False}, 7])
def test_a_callers_permissions_are_a_list_of_names(permissions):
    with pytest.raises(TidegateError, match="permissions: must be a list of names"):
        Caller(key="k", permissions=permissions)


def test_without_a_server_an_external_id_is_counted_as_the_tenant(serve):
    call = serve({"limits": [{"rate": "1/hour", "scope": "tenant"}]})
    asked = [{"X-external_id": name} for name in ("a", "a", "b")] + [{"X-Tenant": "b"}]
    assert [call("GET /", headers).status for headers in asked] == [200, 429, 200, 429]
    assert len({Caller(external_id="a", metadata={"x": []}) for _ in range(2)}) == 1


def test_an_exempt_address_has_no_address_limit_but_keeps_its_callers(serve):
    default = {"ip": "1/hour", "ip_exempt": ["203.0.113.0/24", "2001:db8::1"], "limits": "2/hour"}
    call = serve(default, {"POST /login": {"ip": "1/hour"}})
    for peer in ("203.0.113.9", "::ffff:203.0.113.9", "2001:db8::1"):
        assert statuses(call, *["POST /login"] * 3, peer=peer) == [200] * 3
    for peer in ("203.0.114.1", "2001:db8::2", None):
        assert statuses(call, "GET /", "GET /", peer=peer) == [200, 429]
    assert call("POST /login", ACME, peer="203.0.113.9").quota == (2, 1)
    assert statuses(call, "GET /", "GET /", headers=ACME, peer="203.0.113.9") == [200, 429]


def test_the_default_address_limit_may_count_only_anonymous_requests(serve):
    default = {"ip": "2/hour", "ip_counts": "anonymous"}
    call = serve(default, {"POST /login": {"ip": "1/hour"}}, identify=holder)
    valid, wrong = {"X-Holds": ""}, {"X-Holds": "wrong"}
    assert statuses(call, *["GET /"] * 3, headers=valid) == [200] * 3
    assert [call("GET /", each).status for each in (wrong, {}, wrong, {})] == [401, 200, 429, 429]
    assert statuses(call, "GET /", "POST /login", "POST /login", headers=valid) == [200, 200, 429]


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ({"routes": {"GET /a": {"requires": ["x"], "public": True}}}, "can't go with public"),
        ({"routes": {"GET /a": {"requires": ["x"], "exempt": True}}}, "can't go with exempt"),
        ({"routes": {"GET /a": {"requires": ["read, write"]}}}, "requires.0: must be 1 to 64"),
        ({"routes": {"GET /a": {"requires": True}}}, "must be a list"),
        ({"default": {"ip_exempt": ["10.0.0.1", "10.0.0/8"]}}, "ip_exempt.1: must be an address"),
        ({"default": {"ip_exempt": [7]}}, "ip_exempt.0: must be an address"),
        ({"default": {"ip_counts": "anonymus"}}, "did you mean 'anonymous'"),
        ({"plans": {"a": {"ip_exempt": []}}}, r"set it under \[default\]"),
    ],
)
def test_a_bad_setting_is_named(policy, problem):
    with pytest.raises(TidegateError, match=problem):
        Policy.from_dict(policy)


def test_an_open_route_under_a_guarded_one_is_reported_and_closed_to_old_sdks():
    default = {"ip_exempt": "10.1.2.3/8", "ip_counts": "Anonymous"}
    routes = ROUTES | {"GET /{any}/x": {"public": True}, "PUT /{any}": {"public": True}}
    routes |= {"* /{rest:path}": {"public": True}, "PUT /admin/{rest:path}": {"exempt": True}}
    policy = Policy.from_dict({"default": default, "routes": routes})
    assert Policy.from_dict(policy.document()) == policy
    warned = {each.partition(": ")[0] for each in policy_warnings(policy, b"{}")}
    closed = ("GET /admin/status", "GET /admin/ping", "PUT /admin/{rest:path}")
    assert warned == {f"routes.{name}" for name in closed}
    sent = page_for_0_1(FeedPage(cursor="1", sequence=1, policy=policy.document())).policy["routes"]
    still_open = {name for name, route in sent.items() if route.keys() & {"public", "exempt"}}
    assert still_open == {
        "GET /health",
        "GET /orders.pdf",
        "GET /{any}/x",
        "PUT /{any}",
        "* /{rest:path}",
    }
