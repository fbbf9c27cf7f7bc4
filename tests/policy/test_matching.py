import pytest

from tidegate import Policy
from tidegate._core.policy.matching import RouteMatcher

LIMITED = [
    "POST /login",
    "GET /items/{id}",
    "GET /items/new",
    "GET /n/{id:int}",
    "GET /u/{id:uuid}",
    "* /files/{rest:path}",
    "GET /files/readme",
    "GET /deep/{rest:path}/meta",
    "GET /r/{a}-{b}-{c}.json",
    "GET /x/{rest:path}.{suffix}",
    "GET /",
]
POLICY = Policy.from_dict(
    {
        "routes": {key: {"ip": "1/s"} for key in LIMITED}
        | {"GET /status": {"exempt": True}, "* /static/{rest:path}": {"exempt": True}}
    }
)
match = RouteMatcher(POLICY.routes).match


def limited_by(request):
    route = match(*request.split(" ", 1))
    return {each.key for each in POLICY.routes if route and set(each.ip) & set(route.ip)}


@pytest.mark.parametrize(
    ("request_line", "keys"),
    [
        ("GET /", ["GET /"]),
        ("GET /login", []),
        *[(f"POST {path}", ["POST /login"]) for path in ("/login/", "//login", "/login\n")],
        ("POST /static/../login", ["POST /login"]),
        ("HEAD /items/1", ["GET /items/{id}"]),
        ("GET /items/new", ["GET /items/new"]),
        ("GET /items/", []),
        ("GET /items/1/2", []),
        *[(f"GET /n/{n}", ["GET /n/{id:int}"]) for n in ("1", "01", "+1", "1.0", " 1", "\u0663")],
        ("GET /n/me", []),
        (f"GET /u/{'A' * 32}", ["GET /u/{id:uuid}"]),
        ("PUT /files/a/b\nc", ["* /files/{rest:path}"]),
        ("GET /files/", ["* /files/{rest:path}"]),
        ("GET /files/readme", ["GET /files/readme"]),
        ("GET /files//readme", ["GET /files/readme", "* /files/{rest:path}"]),
        ("GET /deep/a/meta/b/meta", ["GET /deep/{rest:path}/meta"]),
        ("GET /r/1-2-3-4.json", ["GET /r/{a}-{b}-{c}.json"]),
        ("GET /x/a.b/c.d.e", ["GET /x/{rest:path}.{suffix}"]),
    ],
)
def test_which_routes_limit_a_request(request_line, keys):
    assert limited_by(request_line) == set(keys)


def test_an_exemption_holds_only_as_it_is_written():
    paths = ["/status", "/static/a/.b", "/status/", "//status", "/static/../admin"]
    assert [match("GET", path).exempt for path in paths] == [True, True, False, False, False]


def test_long_paths_do_not_backtrack():
    assert match("GET", "/r/" + "-" * 500_000) is None
    assert match("GET", "/x/" + "." * 500_000 + "/a") is None
