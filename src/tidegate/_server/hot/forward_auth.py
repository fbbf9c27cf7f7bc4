"""Serves forward-auth, in which a proxy asks about a request and gets the middleware's answer."""

import json
from collections.abc import MutableMapping
from functools import lru_cache, partial
from typing import Any

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Send

from tidegate._core.addresses import Network
from tidegate._core.api_keys import API_KEY_PREFIXES, api_key_digests
from tidegate._core.errors import TidegateError
from tidegate._core.policy import BUILT_IN_POLICY
from tidegate._core.policy.raw_paths import RawPathMatcher
from tidegate._core.subjects import is_uuid, project_namespace
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._sdk.enforcement.api_keys import identity_of, presented_client, presented_key
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.responses import Answer, Refusals, encode_headers, limit_headers
from tidegate._sdk.enforcement.steps import run_async
from tidegate._sdk.enforcement.usage import add_to_usage
from tidegate._server.hot.forward_openapi import described_route
from tidegate._server.hot.forwarded import forwarded_request
from tidegate._server.hot.key_cache import MAX_CACHED_PROJECTS, KeyCache
from tidegate._server.hot.verify import Tallies
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.interruptions import unless_hung_up
from tidegate._server.web.secret_keys import TRAFFIC_ROLES

_PREFIXES = {"live": "/v1/forward-auth", "test": "/v1/forward-auth-test"}
_NO_SECRET = "The proxy must send a valid secret key in X-Tidegate-Secret."


class _Project:
    """Keeps an enforcer, and so its caches, from one request to the next."""

    def __init__(self, trusted_proxies: tuple[Network, ...], namespace: str) -> None:
        self.policy = BUILT_IN_POLICY
        self.enforcer = Enforcer(
            namespace=namespace,
            policy=lambda: self.policy,
            identify=lambda request: identity_of(
                request, request.raw, namespace.rpartition(":")[2]
            ),
            trusted_proxies=trusted_proxies,
            matcher=RawPathMatcher,
        )


class ForwardAuth:
    """An ASGI application, since a FastAPI route can't take every method."""

    def __init__(
        self,
        authenticator: Authenticator,
        keys: KeyCache,
        store: Store,
        tallies: Tallies,
        trusted_proxies: tuple[Network, ...],
        clock: Clock,
    ) -> None:
        self._authenticator = authenticator
        self._keys = keys
        self._store = store
        self._tallies = tallies
        self._clock = clock
        most = MAX_CACHED_PROJECTS * len(API_KEY_PREFIXES)
        self._project = lru_cache(most)(partial(_Project, trusted_proxies))
        self._refusals = Refusals()

    def routes(self) -> list[BaseRoute]:
        served = [Route(f"{prefix}/{{rest:path}}", self) for prefix in _PREFIXES.values()]
        return [*served, *(described_route(prefix, env) for env, prefix in _PREFIXES.items())]

    async def __call__(self, scope: MutableMapping[str, Any], _: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        origin = connection.headers.get("origin")
        try:
            outcome = await self._judge(connection)
        except TidegateError as error:
            outcome = Outcome(refusal=error)
        except ClientDisconnect:
            return
        if outcome.refusal is None:
            answer = Answer(200, limit_headers(outcome, origin) | _caller_headers(outcome), b"")
        else:
            answer = self._refusals.answer(outcome, origin)
            if connection.headers.get("x-tidegate-refusal") == "headers":
                answer = _in_headers(answer)
        if outcome.not_enforced:
            answer.headers["X-Tidegate-Skipped"] = ", ".join(outcome.not_enforced)
        headers = encode_headers(answer.headers | {"Content-Length": str(len(answer.body))})
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        await send({"type": "http.response.body", "body": answer.body})

    async def _judge(self, connection: HTTPConnection) -> Outcome:
        workspace_id = await self._workspace(connection)
        env = "test" if connection.scope["path"].startswith(_PREFIXES["test"]) else "live"
        project_id = connection.path_params["rest"].partition("/")[0].lower()
        if not is_uuid(project_id):
            raise TidegateError("NOT_FOUND", "There is no such project in this workspace.")
        request = forwarded_request(connection.scope)
        digests = api_key_digests(presented_key(request.headers), env)
        view = await self._keys.view(workspace_id, project_id, digests)
        # The view holds only until the next await, so the key is judged ahead of its turn.
        request.raw = view.judge(digests, presented_client(request.headers), self._clock())
        project = self._project(project_namespace(workspace_id, project_id, env))
        project.policy = view.policy
        async with unless_hung_up(connection):
            outcome = await run_async(project.enforcer.steps(request), self._store, _body_is_unseen)
        if outcome.counts:
            caller, tally = outcome.caller, self._tallies(workspace_id, project_id, env)
            tenant_id, key_id = (caller.tenant, caller.key) if caller else (None, None)
            add_to_usage(tally, outcome, self._clock(), tenant_id, key_id)
        return outcome

    async def _workspace(self, connection: HTTPConnection) -> str:
        secrets = connection.headers.getlist("x-tidegate-secret")
        try:
            key = secrets[0].strip() if len(secrets) == 1 else ""
            principal = await self._authenticator.authenticate_key(key, connection)
        except TidegateError as error:
            if error.code == "UNAUTHENTICATED":
                raise TidegateError(error.code, _NO_SECRET) from None
            raise
        principal.require(TRAFFIC_ROLES)
        return principal.workspace_id


async def _body_is_unseen(_: int) -> bool:
    return False


def _caller_headers(outcome: Outcome) -> dict[str, str]:
    caller = outcome.caller
    if caller is None:
        return {}
    named = {"X-Tenant-Id": caller.tenant, "X-Key-Id": caller.key, "X-Client-Id": caller.client}
    return {name: value.encode().decode("latin-1") for name, value in named.items() if value}


def _in_headers(refusal: Answer) -> Answer:
    """Moves a refusal into the headers of a 403.

    nginx drops a refusal's body, and takes any status but 401 and 403 for a fault.
    """
    body = json.dumps(json.loads(refusal.body), separators=(",", ":"))  # Now in ASCII.
    carried = {"X-Tidegate-Status": str(refusal.status), "X-Tidegate-Body": body}
    return Answer(403, refusal.headers | carried, b"")
