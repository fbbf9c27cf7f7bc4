"""Two node processes and an SDK on each, under calls and a seeded history of changes and faults."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import urllib3

from tests.middleware.clients import call_wsgi
from tests.quotas.auditor import Call, Faults, Span, Tenant, problems
from tests.support.checks import DAY
from tests.support.processes import wait_until
from tests.support.shifted_node import ShiftedNode
from tests.support.templates import copy_postgres_template
from tests.support.tidegate_server import create_workspace
from tidegate import Gate
from tidegate._core.periods import time_text
from tidegate.wsgi import RateLimitMiddleware

ESTIMATE = 8
PLANS = {"prepaid": 0, "small": 60, "large": 400}
POLICY = {
    "units": ["tokens"],
    "default": {"limits": "unlimited", "ip": []},
    "plans": {
        f"{name}-{overage}": {
            "quotas": [{"rate": f"{size} tokens/day", "overage": overage, "notify": [50, 100]}]
        }
        for name, size in PLANS.items()
        for overage in ("allow", "refuse")
    },
    "routes": {"POST /chat": {"amounts": {"tokens": ESTIMATE}, "refund_on": ["5xx"]}},
}
_TENANTS = 12
_PAUSE_SECONDS = 0.03


def chat(environ, start_response):
    """Uses as many tokens as the request says. None is a failure, which is refunded."""
    tokens = int(environ["HTTP_X_TOKENS"])
    environ["tidegate"].settle({"tokens": tokens})
    start_response("200 OK" if tokens else "503 Service Unavailable", [("X-Handled", "yes")])
    return [b""]


class History:
    """Each public method without arguments is one thing that can happen."""

    def __init__(self, folder, clock, postgres, redis, seed):
        self.clock, self.postgres, self.redis = clock, postgres, redis
        self.rng, self.faults, self.tenants = random.Random(seed), Faults(), []
        self.database_url = copy_postgres_template(postgres)
        self.workspace = create_workspace(folder, database_url=self.database_url)
        self.project_id = self.workspace["project_id"]
        settings = {"database_url": self.database_url, "redis_url": redis.url}
        self.nodes = [
            ShiftedNode(folder, clock, store_timeout_ms=20_000, **settings) for _ in range(2)
        ]
        self._anchor = clock() // 60_000 * 60_000
        self._http = urllib3.PoolManager(maxsize=4, retries=False, timeout=60)

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self._http)
            for node in self.nodes:
                stack.push(node)
            with ThreadPoolExecutor() as threads:
                list(threads.map(ShiftedNode.start, self.nodes))
            self.ok("PUT", f"/v1/projects/{self.project_id}/policy", POLICY)
            self.tenants = [self._new_tenant(number) for number in range(_TENANTS)]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def request(self, node, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.workspace['secret_key']}"}
        return self._http.request(method, self.nodes[node].url + path, json=body, headers=headers)

    def ok(self, method, path, body=None, node=0):
        reply = self.request(node, method, path, body)
        assert reply.status < 300, reply.data
        return reply.json() if reply.data else None

    def _new_tenant(self, number):
        plan, size = self._any_plan()
        fields = {"project_id": self.project_id, "name": f"{number}", "plan": plan}
        made = self.ok("POST", "/v1/tenants", fields | {"billing_anchor": time_text(self._anchor)})
        key = self.ok("POST", "/v1/keys", {"tenant_id": made["id"]})["key"]
        tenant = Tenant(made["id"], key, (0, 1, None)[number % 3], number % 2 == 0, [size])
        self._grant_to(tenant)
        return tenant

    def _any_plan(self):
        name = self.rng.choice(list(PLANS))
        return f"{name}-{self.rng.choice(['allow', 'refuse'])}", PLANS[name]

    # Calls.

    @contextmanager
    def traffic(self):
        """Calls each node through verify and through an SDK, until the block ends."""
        options = {name: self.workspace[name] for name in ("secret_key", "project_id")}
        stop = threading.Event()
        with ExitStack() as stack:
            gates = [stack.enter_context(Gate(n.url, timeout=20, **options)) for n in self.nodes]
            threads, callers = stack.enter_context(ThreadPoolExecutor(4)), []
            stack.callback(stop.set)
            for node, gate in enumerate(gates):
                app = RateLimitMiddleware(chat, gate=gate, api_keys=True)
                # Until it has read the feed, an SDK does not know whose calls it passes.
                wait_until(lambda app=app: call_wsgi(app, "GET /").status == 401)
                for call in (self._verify, partial(self._request, app)):
                    rng = random.Random(self.rng.random())
                    callers.append(threads.submit(self._keep_calling, call, node, rng, stop))
            yield
            stop.set()
            for caller in callers:
                caller.result()

    def _keep_calling(self, call, node, rng, stop):
        own = [each for each in self.tenants if each.node in (node, None)]
        while not stop.wait(_PAUSE_SECONDS):
            tenant, started, before = rng.choice(own), time.monotonic(), self.clock()
            if answer := call(node, tenant, rng):
                spans = Span(started, time.monotonic()), Span(before, self.clock())
                tenant.calls.append(Call(node, *spans, *answer))

    def _verify(self, node, tenant, rng):
        amount = rng.randint(1, 9)
        body = {"project_id": self.project_id, "key": tenant.key, "amounts": {"tokens": amount}}
        try:
            reply = self.request(node, "POST", "/v1/keys/verify", body)
        except urllib3.exceptions.NewConnectionError:
            return None
        except urllib3.exceptions.ProtocolError:
            return amount, amount, False
        verdict = reply.json()["verdict"] if reply.status == 200 else None
        return (amount, amount) if verdict and verdict["allowed"] else None

    def _request(self, app, _, tenant, rng):
        amount = ESTIMATE if tenant.is_steady else rng.choice([0, 0, 1, 5, ESTIMATE, 13])
        headers = {"Authorization": f"Bearer {tenant.key}", "X-Tokens": f"{amount}"}
        is_admitted = "X-Handled" in call_wsgi(app, "POST /chat", headers).headers
        return (ESTIMATE, amount) if is_admitted else None

    # Changes and faults.

    def pause(self):
        time.sleep(self.rng.uniform(0.1, 0.7))

    def grant(self):
        self._grant_to(self.rng.choice(self.tenants))

    def _grant_to(self, tenant):
        body = {
            "id": f"after {tenant.granted}",
            "unit": "tokens",
            "amount": self.rng.randint(9, 200),
        }
        for node in (0, 1):  # A payment webhook is often sent twice.
            self.ok("POST", f"/v1/tenants/{tenant.id}/credits", body, node)
        tenant.granted += body["amount"]

    def change_plan(self):
        tenant = self.rng.choice([each for each in self.tenants if not each.is_steady])
        plan, size = self._any_plan()
        tenant.sizes.append(size)
        self.ok("PATCH", f"/v1/tenants/{tenant.id}", {"plan": plan}, self.rng.randrange(2))

    def end_period(self):
        now = self.clock()
        self.clock.jump_to(now + DAY - (now - self._anchor) % DAY - 300)
        time.sleep(0.3)

    def wipe_redis(self):
        self.redis.call("FLUSHALL")

    def restart_redis(self):
        with _noted(self.faults.redis_outages):
            self.redis.kill()
            self._meanwhile()
            self.redis.start()

    def kill_node(self):
        node = self.rng.randrange(2)
        self.nodes[node].kill()
        self.faults.kills.append((node, time.monotonic()))
        self._meanwhile(self.wipe_redis)
        self.nodes[node].start()

    def stop_database(self):
        with _noted(self.faults.database_outages):
            self.postgres.kill()
            self._meanwhile(self.wipe_redis, self.end_period)
            self.postgres.start()
            for node in (0, 1):
                wait_until(lambda n=node: self.request(n, "GET", "/v1/projects").status == 200)

    def _meanwhile(self, *events):
        self.pause()
        self.rng.choice([self.pause, *events])()
        self.pause()

    # The audit.

    def problems(self):
        """Returns what is wrong with the books, once both nodes have posted all that they have."""
        found, of_project = [], f"project_id={self.project_id}"
        for node in (0, 1):
            for path in (
                "usage",
                "statements",
            ):  # Reading either stores what the node has buffered.
                self.ok("GET", f"/v1/{path}?{of_project}", node=node)
        for tenant in self.tenants:
            of_tenant = f"{of_project}&tenant_id={tenant.id}"
            (quota,) = self.ok("GET", f"/v1/tenants/{tenant.id}/status")["quotas"]
            statements = self.ok("GET", f"/v1/statements?{of_tenant}")["data"]
            events = self.ok("GET", f"/v1/events?{of_tenant}&type=quota.threshold")["data"]
            sent = [each["data"] for each in events]
            own = problems(tenant, self.faults, statements, quota["credits"], sent)
            found += (f"tenant {self.tenants.index(tenant)}: {each}" for each in own)
        return found

    def lasting_problems(self):
        """The same, after the time that a node may need to see that Redis is back."""
        with suppress(AssertionError):
            wait_until(lambda: not self.problems(), seconds=15)
        # The audit that passed may have started repairs, which must leave the books right too.
        return self.problems()


@contextmanager
def _noted(spans):
    started = time.monotonic()
    yield
    spans.append(Span(started, time.monotonic()))
