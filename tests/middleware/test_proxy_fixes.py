"""The order in which middleware is installed never changes the client in silence."""

from functools import partial

import django
import pytest
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from fastapi import FastAPI
from flask import Flask, request
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from tests.middleware.clients import asgi_echo, call_asgi, call_wsgi, wsgi_echo
from tidegate import Policy, asgi, wsgi
from tidegate.fastapi import install
from tidegate.flask import Tidegate

if not settings.configured:
    settings.configure(SECRET_KEY="unused")
    django.setup()

POLICY = Policy.from_dict({"default": {"ip": "1/minute"}})
CLIENTS = [f"198.51.100.{n}" for n in (1, 2, 3)]


def from_each_client(call, path="/"):
    """Each forges a first hop, which the one proxy leaves in front of the true one."""
    hops = (f"203.0.113.{n}, {client}" for n, client in enumerate(CLIENTS * 2))
    return [call(f"GET {path}", {"X-Forwarded-For": each}).status for each in hops]


@pytest.mark.parametrize("order", ["fix limits", "limits fix", "fix mount limits", "fix wrap"])
def test_flask_with_proxy_fix(order, caplog):
    def identify(request):
        request.raw["identified"] = request.client_ip

    app = served = Flask(__name__)

    @app.get("/")
    def index():
        assert request.environ["identified"] == request.remote_addr
        assert request.environ["werkzeug.proxy_fix.orig"]["REMOTE_ADDR"] == "192.0.2.1"
        return {}

    for step in order.split():
        if step == "fix":
            app.wsgi_app = ProxyFix(app.wsgi_app)
        elif step == "mount":
            app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/mounted": wsgi_echo})
        elif step == "limits":
            Tidegate(app, policy=POLICY, identify=identify)
        else:
            served = wsgi.RateLimitMiddleware(app, policy=POLICY, identify=identify)
    call = partial(call_wsgi, served)
    assert from_each_client(call) == [200] * 3 + [429] * 3
    assert from_each_client(call, "/mounted") == [429] * 6
    assert caplog.messages == []


@pytest.mark.parametrize("order", ["fix limits", "limits fix", "fix wrap"])
def test_fastapi_with_uvicorns_proxy_headers(order, caplog):
    app = served = FastAPI()
    app.get("/")(lambda: None)
    for step in order.split():
        if step == "fix":
            app.add_middleware(ProxyHeadersMiddleware, trusted_hosts="192.0.2.1")
        elif step == "limits":
            install(app, policy=POLICY)
        else:
            served = asgi.RateLimitMiddleware(app, policy=POLICY)
    assert from_each_client(partial(call_asgi, served)) == [200] * 3 + [429] * 3
    assert caplog.messages == []


def own_wsgi_fix(environ, start_response):
    environ["REMOTE_ADDR"] = CLIENTS[0]
    return wsgi_echo(environ, start_response)


async def own_asgi_fix(scope, receive, send):
    scope["client"] = (CLIENTS[0], 0)
    await asgi_echo(scope, receive, send)


def own_django_fix(get_response):
    def fix(request):
        request.META["REMOTE_ADDR"] = CLIENTS[0]
        return get_response(request)

    return fix


@pytest.mark.parametrize("kind", ["wsgi", "asgi", "django"])
@pytest.mark.parametrize(("trusted", "errors"), [(None, 1), (["192.0.2.1"], 0)])
def test_unknown_middleware_that_changes_the_address_is_an_error(kind, trusted, errors, caplog):
    middleware = ["tidegate.django.RateLimitMiddleware", f"{__name__}.own_django_fix"]
    options = {"trusted_proxies": trusted}
    with override_settings(MIDDLEWARE=middleware, TIDEGATE=options, ROOT_URLCONF=()):
        call = {
            "wsgi": partial(call_wsgi, wsgi.RateLimitMiddleware(own_wsgi_fix, **options)),
            "asgi": partial(call_asgi, asgi.RateLimitMiddleware(own_asgi_fix, **options)),
            "django": partial(call_wsgi, WSGIHandler()),
        }[kind]
        for _ in range(2):
            call("GET /", {"X-Forwarded-For": CLIENTS[0]})
    assert caplog.text.count(f"address from 192.0.2.1 to {CLIENTS[0]}") == errors
