"""Finds the caller that a request's API key stands for."""

from tidegate._core.api_keys import metadata_of
from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Layer
from tidegate._core.project_view import Judgement
from tidegate._sdk.enforcement.identity import Identity
from tidegate._sdk.enforcement.request import Headers, Request

_NO_KEY = "Send an API key as 'Authorization: Bearer …' or in X-API-Key."
_KEY_SCHEMES = ("bearer", "api-key", "token")


def presented_key(headers: Headers) -> str:
    """Authorization may hold a token of the application's own, beside the key in X-API-Key."""
    scheme, _, token = headers.get("authorization", "").strip(" \t").partition(" ")
    scheme = scheme.lower()
    key = token.strip(" \t") if scheme in _KEY_SCHEMES else ""
    if not (scheme == "bearer" and key.startswith("tg_")):
        key = headers.get("x-api-key", "").strip(" \t") or key
    return key if key.isascii() else _as_sent(key)


def presented_client(headers: Headers) -> str | None:
    return _as_sent(headers.get("x-client-id", "").strip(" \t")) or None


def _as_sent(value: str) -> str:
    return value.encode("latin-1", errors="replace").decode(errors="replace")


def identity_of(request: Request, judgement: Judgement, env: str) -> Identity | None:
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
    caller = Caller(
        key=key.id,
        tenant=tenant.id,
        plan=tenant.plan,
        client=presented_client(request.headers) if key.partner and refusal is None else None,
        external_id=tenant.external_id,
        permissions=key.permissions,
        metadata=metadata_of(tenant, key),
        billing_anchor=tenant.billing_anchor,
    )
    own = Layer(limits=key.limits) if key.limits is not None else None
    is_unrestricted, billing = key.permissions is None, tenant.billing_in(env)
    return Identity(caller, judgement.overrides, own, refusal, is_unrestricted, billing)
