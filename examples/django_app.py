"""Run with: gunicorn django_app:app --chdir examples"""

from accounts import COUNTERS_URL, POLICY
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

from tidegate.django import throttle

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    MIDDLEWARE=["tidegate.django.RateLimitMiddleware"],
    TIDEGATE={"gate": COUNTERS_URL, "policy": POLICY, "identify": "accounts.identify"},
)


@throttle("5/minute")
def login(request):
    return JsonResponse({"ok": True})


def export(request, id):
    caller = request.tidegate.caller
    return JsonResponse({"export": id, "tenant": caller and caller.tenant})


def status(request):
    return JsonResponse({"ok": True})


urlpatterns = [path("login", login), path("exports/<int:id>", export), path("status", status)]
app = get_wsgi_application()
