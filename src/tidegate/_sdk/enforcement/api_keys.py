"""Finds the caller that a request's Tidegate API key stands for."""

from functools import lru_cache

import msgspec

from tidegate._core.credentials import bearer_token
from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Layer, tenant_overrides
from tidegate._core.project_view import Judgement
from tidegate._sdk.enforcement.enforcer import Identity
from tidegate._sdk.enforcement.request import Headers, Request

_NO_KEY = "Send an API key as 'Authorization: Bearer …' or in X-API-Key."


def presented_key(headers: Headers) -> str:
    """Authorization may hold a token of the application's own, beside the key in X-API-Key."""
    token = bearer_token(headers.get("authorization", ""))
    return token if token.startswith("tg_") else headers.get("x-api-key", "").strip() or token


def presented_client(headers: Headers) -> str | None:
    client: str = headers.get("x-client-id", "").strip()
    return client.encode("latin-1").decode(errors="replace") or None


def identity_of(request: Request, judgement: Judgement) -> Identity | None:
    """On a public route, a key that can't be used is the same as none."""
    key, tenant = judgement.key, judgement.tenant
    if judgement.code and request.public:
        return None
    if key is None or tenant is None:
        if presented_key(request.headers):
            raise TidegateError("API_KEY_INVALID")
        raise TidegateError("API_KEY_MISSING", _NO_KEY)
    refusal = TidegateError(judgement.code) if judgement.code else None
    if refusal is not None and refusal.status == 401:
        raise refusal  # Whoever holds a dead key learns nothing of the tenant's usage.
    client = presented_client(request.headers) if key.partner and refusal is None else None
    return Identity(
        Caller(key=key.id, tenant=tenant.id, plan=tenant.plan, client=client),
        _tenant_layer(msgspec.json.encode(tenant.overrides)) if tenant.overrides else None,
        Layer(limits=key.limits) if key.limits is not None else None,
        refusal,
    )


@lru_cache(maxsize=4_096)
def _tenant_layer(overrides: bytes) -> Layer:
    return tenant_overrides(msgspec.json.decode(overrides))
