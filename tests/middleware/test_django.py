from functools import partial

import django
import pytest
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.core.exceptions import ValidationError
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import include, path, re_path
from django.utils.decorators import method_decorator
from django.views import View

from tests.middleware.clients import call_asgi, call_wsgi, statuses
from tidegate import Policy, TidegateError, wsgi
from tidegate.django import RateLimitMiddleware, throttle

if not settings.configured:
    settings.configure(SECRET_KEY="unused")
    django.setup()

LOCALE = "django.middleware.locale.LocaleMiddleware"


def plain(request, **_):
    return HttpResponse(request.body)


async def waiting(request):
    return HttpResponse()


def invalid(request):
    raise ValidationError({"email": "is taken", "__all__": "is inconsistent"})


class Plain(View):
    def get(self, request):
        return HttpResponse()


@throttle("1/minute")
class Whole(Plain): ...


@method_decorator(throttle("1/minute"), name="dispatch")
class Dispatched(Plain): ...


@method_decorator([throttle("1/minute"), throttle("5/hour")], name="dispatch")
class Listed(Plain): ...


class Stacked(View):
    @method_decorator(throttle("1/minute"))
    @method_decorator(throttle("5/hour"))
    def get(self, request):
        return HttpResponse()


class Part(View):
    @throttle("1/minute")
    async def get(self, request):
        return HttpResponse()


VIEWS = (Whole, Dispatched, Listed, Stacked, Part)


class Urls:
    limited = throttle("1/minute")
    with override_settings(USE_I18N=True):
        urlpatterns = (
            path("plain", plain),
            path("invalid", invalid),
            path("shop/", include([path("<int:id>", limited(plain))])),
            re_path(r"^(?P<id>[0-9]{1,4})/?$", limited(plain)),
            path("async", limited(waiting)),
            *[path(view.__name__, view.as_view()) for view in VIEWS],
            *i18n_patterns(path("page", limited(plain))),
        )


@pytest.fixture(autouse=True)
def project():
    with override_settings(ROOT_URLCONF=Urls, ALLOWED_HOSTS=["*"], MIDDLEWARE=[LOCALE]):
        yield


@pytest.fixture(params=["wsgi", "asgi", "wrapped"])
def call(request):
    if request.param == "wrapped":
        return partial(call_wsgi, wsgi.RateLimitMiddleware(WSGIHandler()))
    with override_settings(MIDDLEWARE=["tidegate.django.RateLimitMiddleware", LOCALE]):
        if request.param == "wsgi":
            return partial(call_wsgi, WSGIHandler())
        return partial(call_asgi, ASGIHandler())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("GET /shop/1", "BREW /shop/2"),
        ("GET /1", "GET /2/"),
        ("GET /async", "POST /async"),
        ("GET /en/page", "GET /fr/page"),
        *[(f"GET /{view.__name__}", f"HEAD /{view.__name__}") for view in VIEWS],
    ],
)
def test_a_throttle_holds_wherever_the_view_is(call, first, second):
    assert statuses(call, first, second) == [200, 429]
    assert call("GET /plain").quota == (120, 118)


@pytest.mark.parametrize("route", ["POST /shop/{n:int}", "GET /Part", "/page"])
def test_a_throttle_that_does_not_fit_the_policy_stops_start_up(route):
    def start(count):
        rates = [f"9/{seconds}s" for seconds in range(1, count + 1)]
        policy = Policy.from_dict({"routes": {route: {"ip": rates}}})
        with override_settings(TIDEGATE={"policy": policy}):
            RateLimitMiddleware(plain)

    start(6)
    with pytest.raises(TidegateError, match="1 to 8 limits, not 9"):
        start(7)


def test_a_throttle_with_no_middleware_is_loud(caplog):
    assert call_wsgi(WSGIHandler(), "GET /shop/1").status == 500
    assert "was not enforced" in caplog.text


@pytest.mark.parametrize("call", ["wsgi", "asgi"], indirect=True)
def test_validation_errors_get_the_envelope(call):
    reply = call("POST /invalid")
    assert (reply.status, reply.quota) == (400, (120, 119))
    assert reply.json()["details"]["fieldErrors"] == {
        "email": ["is taken"],
        "body": ["is inconsistent"],
    }


@pytest.mark.parametrize("call", ["asgi"], indirect=True)
def test_a_body_of_undeclared_length_is_measured_and_kept(call):
    headers = {"Content-Type": "application/json"}
    assert call("POST /plain", headers, chunks=[b"[1,", b"2]"]).body == b"[1,2]"
    assert call("POST /plain", headers, chunks=[bytes(2**20)] * 6).status == 413
