"""An application behind the real middleware, whose handler does what each call tells it to."""

from functools import partial

from tests.middleware.clients import call_asgi, call_wsgi
from tidegate import asgi, wsgi

POLICY = {
    "units": ["tokens"],
    "default": {"limits": "1000/hour", "ip": [], "refund_on": ["5xx"]},
    "plans": {
        "small": {"quotas": "3/month"},
        "large": {"quotas": "5/month"},
        "prepaid": {"quotas": "0/month"},
        "tokens": {"quotas": ["10/month", "1,000 tokens/month"]},
        "metered": {"quotas": [{"rate": "1,000 tokens/month", "overage": "allow"}]},
        "hurried": {"limits": "2/hour", "quotas": "3/month"},
    },
    "routes": {
        "POST /chat": {"amounts": {"tokens": 400}},
        "POST /export": {"cost": 2},
        "POST /pay": {"on_failure": "closed"},
        "GET /free": {"cost": 0},
        "GET /plain": {"refund_on": []},
    },
}


class Shop:
    def __init__(self, interface, **options):
        if interface == "asgi":
            self._call = partial(call_asgi, asgi.RateLimitMiddleware(self._asgi, **options))
        else:
            self._call = partial(call_wsgi, wsgi.RateLimitMiddleware(self._wsgi, **options))
        self.headers = {}

    def __call__(self, line="GET /", *, reserve=None, settle=None, meanwhile=None, status=200):
        """The handler reserves tokens, calls `meanwhile`, settles, and answers with `status`."""
        self._work = reserve, partial(_finish, meanwhile, settle, status)
        return self._call(line, self.headers)

    def passes(self, count, line="GET /", **work):
        """Makes the calls one after another, and returns how many reached the handler."""
        statuses = [self(line, **work).status for _ in range(count)]
        assert set(statuses) <= {work.get("status", 200), 429}
        return count - statuses.count(429)

    async def _asgi(self, scope, receive, send):
        call, (reserve, finish) = scope["state"]["tidegate"], self._work
        if reserve is not None:
            await call.reserve({"tokens": reserve})
        await send({"type": "http.response.start", "status": finish(call)})
        await send({"type": "http.response.body"})

    def _wsgi(self, environ, start_response):
        call, (reserve, finish) = environ["tidegate"], self._work
        if reserve is not None:
            call.reserve({"tokens": reserve})
        start_response(f"{finish(call)} Done", [])
        return []


def _finish(meanwhile, settle, status, call):
    if meanwhile is not None:
        meanwhile()
    if settle is not None:
        call.settle({"tokens": settle})
    return status


def refusal(reply):
    """Returns a 429's code, and the unit that it names."""
    assert reply.status == 429
    return reply.json()["code"], reply.json()["details"].get("unit")
