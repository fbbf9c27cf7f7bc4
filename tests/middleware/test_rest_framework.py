from functools import partial

import django
import pytest
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from django.urls import include, path

from tests.middleware.clients import call_wsgi, statuses
from tidegate import Policy, TidegateError
from tidegate.django import throttle

if not settings.configured:
    settings.configure(SECRET_KEY="unused")
    django.setup()

PROJECT = {
    "ALLOWED_HOSTS": ["*"],
    "MIDDLEWARE": ["tidegate.django.RateLimitMiddleware"],
    "REST_FRAMEWORK": {
        "UNAUTHENTICATED_USER": None,
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    },
}


def urls():
    # The framework reads its settings as it is imported.
    from rest_framework import generics, mixins, routers, viewsets
    from rest_framework.decorators import action, api_view
    from rest_framework.response import Response
    from rest_framework.urlpatterns import format_suffix_patterns

    def free(*_, **__):
        return Response()

    limited = throttle("1/minute")

    class Items(mixins.UpdateModelMixin, viewsets.ViewSet):
        list, update, create = limited(free), limited(free), free

        @action(detail=True, methods=["post"])
        @limited
        def send(self, request, **_):
            return Response()

    class Orders(generics.ListCreateAPIView):
        list, create = free, limited(free)

    router = routers.DefaultRouter()
    router.register("items", Items, "item")
    views = [
        path("orders/", Orders.as_view()),
        path("below", api_view()(limited(free))),
        path("above", limited(api_view()(free))),
    ]
    return (path("api/", include(router.urls)), *format_suffix_patterns(views))


@pytest.fixture
def serve():
    def serve(**options):
        with override_settings(TIDEGATE=options):
            return partial(call_wsgi, WSGIHandler())

    with override_settings(**PROJECT), override_settings(ROOT_URLCONF=urls()):
        yield serve


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("HEAD /api/items/", "GET /api/items/"),
        ("PUT /api/items/1/", "PUT /api/items/2/"),
        ("PATCH /api/items/1/", "PATCH /api/items/2/"),
        ("POST /api/items/1/send/", "POST /api/items/2/send/"),
        ("POST /orders/", "POST /orders/"),
        ("GET /below", "GET /below"),
        ("GET /above", "GET /above"),
        ("GET /api/items/", "GET /api/items.json"),
        ("POST /api/items/1/send.json/", "POST /api/items/2/send/"),
        ("GET /below", "GET /below.json"),
    ],
)
def test_a_throttle_holds_wherever_the_handler_is(serve, first, second):
    call = serve()
    assert statuses(call, first, second) == [200, 429]
    assert statuses(call, *["POST /api/items/", "GET /orders/"] * 2) == [200] * 4


def test_a_format_suffix_does_not_escape_the_policy(serve):
    routes = {
        "POST /api/items/": {"ip": "1/minute"},
        "GET /orders/": {"ip": "2/minute"},
        "GET /orders.json": {"ip": "1/minute"},
    }
    call = serve(policy=Policy.from_dict({"routes": routes}))
    assert statuses(call, "POST /api/items.json", "POST /api/items/") == [200, 429]
    lines = ["GET /orders.json"] * 2 + ["GET /orders/"] * 2
    assert statuses(call, *lines) == [200, 429, 200, 429]


def test_a_throttle_among_the_throttle_classes_stops_start_up(serve):
    from rest_framework.views import APIView

    class Orders(APIView):
        throttle_classes = (throttle("1/minute"),)

    with (
        override_settings(ROOT_URLCONF=(path("orders", Orders.as_view()),)),
        pytest.raises(TidegateError, match=r"can't go in Orders\.throttle_classes"),
    ):
        serve()
