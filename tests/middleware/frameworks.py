"""Builds the same small application in Flask, FastAPI and Django."""

from contextlib import ExitStack
from functools import partial
from types import ModuleType

import django
import fastapi
import flask
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path

import tidegate.django
import tidegate.fastapi
import tidegate.flask
from tests.middleware.clients import call_asgi, call_wsgi, identify
from tidegate import Gate, Policy

if not settings.configured:
    settings.configure(SECRET_KEY="unused")
    django.setup()

FRAMEWORKS = ["flask", "fastapi", "django"]
SERVERS = object()
"""As a `policy`, it leaves that to the gate's server."""


class Builder(ExitStack):
    """The view at `/` reserves the tokens in X-Tokens, and answers with the status in X-Status."""

    def __init__(self, framework):
        super().__init__()
        self.throttle = getattr(tidegate, framework).throttle
        self._build = getattr(self, f"_{framework}")

    def __call__(self, *throttles, policy=None, **options):
        """Returns a function that sends a request, with X-Name headers from its arguments."""

        def decorated(view):
            for throttle in reversed(throttles):
                view = throttle(view)
            return view

        usual = {"gate": Gate()}
        if not options.get("api_keys"):
            usual["identify"] = identify
            usual["policy"] = None if policy is SERVERS else Policy.from_dict(policy or {})
        call = self._build(decorated, usual | options)

        def send(line="GET /", peer="192.0.2.1", headers=None, **named):
            given = {f"X-{name}": str(value) for name, value in named.items()}
            return call(line, given | (headers or {}), peer=peer)

        return send

    def _flask(self, decorated, options):
        def view():
            headers = flask.request.headers
            if "X-Tokens" in headers:
                flask.request.environ["tidegate"].reserve({"tokens": int(headers["X-Tokens"])})
            return "", int(headers.get("X-Status", 200))

        app = flask.Flask(__name__)
        tidegate.flask.Tidegate(app, **options)
        app.route("/", methods=["GET", "POST"])(decorated(view))
        return partial(call_wsgi, app)

    def _fastapi(self, decorated, options):
        async def view(request: fastapi.Request):
            if "X-Tokens" in request.headers:
                await request.state.tidegate.reserve({"tokens": int(request.headers["X-Tokens"])})
            return fastapi.Response(status_code=int(request.headers.get("X-Status", 200)))

        app = fastapi.FastAPI()
        tidegate.fastapi.install(app, **options)
        tidegate.fastapi.install_error_handlers(app)
        app.api_route("/", methods=["GET", "POST"])(decorated(view))
        return partial(call_asgi, app)

    def _django(self, decorated, options):
        def view(request):
            if "X-Tokens" in request.headers:
                request.tidegate.reserve({"tokens": int(request.headers["X-Tokens"])})
            return HttpResponse(status=int(request.headers.get("X-Status", 200)))

        urls = ModuleType("urls")
        urls.urlpatterns = [path("", decorated(view))]
        middleware = ["tidegate.django.RateLimitMiddleware"]
        self.enter_context(
            override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware, TIDEGATE=options)
        )
        return partial(call_wsgi, WSGIHandler())


def header(name, convert=str):
    """Returns a function that reads X-Name from a request, or gives None."""

    def read(request):
        value = request.headers.get(f"X-{name}")
        return None if value is None else convert(value)

    return read


def later(function):
    """Returns the function as an async one."""

    async def call(*arguments):
        return function(*arguments)

    return call
