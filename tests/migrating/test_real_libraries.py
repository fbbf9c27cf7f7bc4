"""An application on Flask-Limiter and one on slowapi, each beside itself as the manual moves it.

Both get the same requests, and must refuse the same ones.
"""

import inspect
import random
import re
from collections import Counter, defaultdict
from functools import partial

import fastapi
import flask
import flask_limiter
import pytest
import slowapi
from slowapi.errors import RateLimitExceeded
from slowapi.middleware import SlowAPIASGIMiddleware

import tidegate.fastapi
import tidegate.flask
from tests.manual.pages import ROOT
from tests.middleware.clients import call_asgi, call_wsgi
from tidegate import Policy

RATES = {"free": "3/hour", "pro": "6 per hour"}
INTERNAL = "10.0.0.1"
POLICY = Policy.from_dict(
    {
        "units": ["points"],
        "default": {"ip": []},
        "routes": {
            path: {"ip": [{"id": "shared", "rate": "5/hour"}]} for path in ("/first", "/second")
        },
    }
)
LINES = ["GET /search", "GET /reports", "GET /comments", "POST /comments", "GET /bulk"]
LINES += ["GET /first", "GET /second"]


def user(request):
    return request.headers["X-User"]


def plan_rate(request):
    return RATES[request.headers["X-Plan"]]


def is_staff(request):
    return user(request) == "staff"


def points(request):
    return int(request.headers["X-Points"])


def too_many(request, error):
    return 429, {}, {"error": "slow down"}


def is_internal(request):
    return request.client_ip == INTERNAL


def flask_app(limits):
    """`limits` gives each view's decorator, and a function that the weighted view calls first."""
    app, admin = flask.Flask(__name__), flask.Blueprint("admin", __name__)
    decorators, reserve = limits(app)

    for name in ("search", "reports", "comments", "bulk", "first", "second", "login"):

        def view(name=name):
            if name == "bulk":
                reserve()
            return {}, 200 if name != "login" or user(flask.request) == "ada" else 401

        view.__name__ = view.__qualname__ = name  # Flask-Limiter finds a view by its name.
        limited = decorators.get(name, lambda view: view)(view)
        app.route(f"/{name}", methods=["GET", "POST"])(limited)
    for name in ("users", "keys"):
        admin.add_url_rule(f"/admin/{name}", name, dict)
    decorators["admin"](admin)
    app.register_blueprint(admin)
    return partial(call_wsgi, app)


def with_flask_limiter(app):
    request = flask.request
    limiter = flask_limiter.Limiter(
        lambda: request.remote_addr,
        app=app,
        storage_uri="memory://",
        strategy="moving-window",
        on_breach=lambda _: flask.make_response({"error": "slow down"}, 429),
    )
    limiter.request_filter(lambda: request.remote_addr == INTERNAL)
    shared = limiter.shared_limit("5/hour", scope="shared")
    by_user = partial(limiter.limit, key_func=lambda: user(request))
    return {
        "search": by_user(lambda: plan_rate(request)),
        "reports": limiter.limit("4/hour", exempt_when=lambda: is_staff(request)),
        "comments": by_user("2/hour", methods=["POST"]),
        "bulk": by_user("20/hour", cost=lambda: points(request)),
        "login": limiter.limit("3/hour", deduct_when=lambda response: response.status_code != 200),
        "admin": by_user("2/hour"),
        "first": shared,
        "second": shared,
    }, lambda: None


def moved(throttle):
    return {
        "search": throttle(plan_rate, per=user),
        "reports": throttle("4/hour", when=lambda request: not is_staff(request)),
        "comments": throttle("2/hour", per=user, when=lambda request: request.method == "POST"),
        "bulk": throttle("20 points/hour", per=user),
        "login": throttle("3/hour", refund_on=[200]),
        "admin": throttle("2/hour", per=user),
    }


def flask_with_tidegate(app):
    def reserve():
        flask.request.environ["tidegate"].reserve({"points": points(flask.request)})

    tidegate.flask.Tidegate(app, policy=POLICY, exempt_when=is_internal, on_refusal=too_many)
    return moved(tidegate.flask.throttle), reserve


def fastapi_app(limits):
    app = fastapi.FastAPI()
    decorators = limits(app)
    for name in ("search", "reports", "comments", "bulk", "first", "second"):

        async def view(request: fastapi.Request):
            if request.url.path == "/bulk" and hasattr(request.state, "tidegate"):
                await request.state.tidegate.reserve({"points": points(request)})
            return {}

        view.__name__ = name  # slowapi finds a view by its name.
        limited = decorators.get(name, lambda view: view)(view)
        app.api_route(f"/{name}", methods=["GET", "POST"])(limited)
    return partial(call_asgi, app)


def with_slowapi(app):
    def key(request):
        return f"{request.headers['X-Plan']}:{user(request)}"

    limiter = slowapi.Limiter(lambda request: request.client.host, strategy="moving-window")
    app.state.limiter = limiter
    app.add_middleware(SlowAPIASGIMiddleware)
    refusal = fastapi.responses.JSONResponse({"error": "slow down"}, 429)
    app.add_exception_handler(RateLimitExceeded, lambda *_: refusal)
    shared = limiter.shared_limit("5/hour", scope="shared")
    return {
        "search": limiter.limit(lambda key: RATES[key.partition(":")[0]], key_func=key),
        "reports": limiter.limit("4/hour", exempt_when=is_staff),
        "comments": limiter.limit("2/hour", key_func=user, methods=["POST"]),
        "bulk": limiter.limit("20/hour", key_func=user, cost=points),
        "first": shared,
        "second": shared,
    }


def fastapi_with_tidegate(app):
    tidegate.fastapi.install(app, policy=POLICY, on_refusal=too_many)
    return moved(tidegate.fastapi.throttle)


def statuses_if_alike(before, after, lines, peers):
    chance, seen = random.Random(3), defaultdict(Counter)
    for _ in range(400):
        line, peer = chance.choice(lines), chance.choice(peers)
        name, plan = chance.choice([("ada", "free"), ("bob", "pro"), ("staff", "pro")])
        headers = {"X-User": name, "X-Plan": plan, "X-Points": str(chance.randint(1, 9))}
        old, new = before(line, headers, peer=peer), after(line, headers, peer=peer)
        assert (new.status, new.json()) == (old.status, old.json()), (line, headers, peer)
        seen[line][new.status] += 1
    return seen


@pytest.mark.parametrize("library", ["Flask-Limiter", "slowapi"])
def test_the_moved_application_refuses_the_same_requests(library):
    lines, peers = LINES, ["192.0.2.1", "192.0.2.2"]
    if library == "slowapi":
        apps = fastapi_app(with_slowapi), fastapi_app(fastapi_with_tidegate)
    else:
        apps = flask_app(with_flask_limiter), flask_app(flask_with_tidegate)
        lines, peers = (
            [*lines, "POST /login", "GET /admin/users", "GET /admin/keys"],
            [*peers, INTERNAL],
        )
    seen = statuses_if_alike(*apps, lines, peers)
    assert [line for line in lines if not (seen[line][200] and seen[line][429])] == [
        "GET /comments"
    ]


@pytest.mark.parametrize("limiter", [flask_limiter.Limiter, slowapi.Limiter])
def test_the_table_has_a_row_for_every_argument_of_theirs(limiter):
    guide = (ROOT / "docs/guides/move-from-slowapi.md").read_text()
    rows = re.findall(r"^\| (.*?) \|", guide, re.MULTILINE)
    named = set(re.findall(r"\w+", " ".join(rows)))
    methods = limiter.__init__, limiter.limit, limiter.shared_limit, limiter.exempt
    theirs = {name for method in methods for name in inspect.signature(method).parameters}
    # Flask-Limiter repeats a limit's arguments for its default and application limits.
    theirs = {re.sub(r"^(default|application)_limits_", "", name) for name in theirs}
    assert theirs - named == {"self", "limit_value", "obj"} | ({"app"} & theirs)
