"""Makes the client the same, whether middleware that reads a proxy's headers is inside or outside.

Such middleware replaces the request's address. When it is inside Tidegate's, a copy of it is first
run on a copy of the request.
"""

import copy
import logging
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.routers import layers

# These are Werkzeug's and uvicorn's. They only rewrite the request.
_KNOWN = {"ProxyFix", "ProxyHeadersMiddleware"}

_Scope = MutableMapping[str, Any]

logger = logging.getLogger("tidegate")


class ProxyFixes:
    """Holds a copy of each known middleware inside `app`, with no application behind it."""

    def __init__(self, app: Any = None, *, is_asgi: bool = False) -> None:
        self.known = list(_copies(app, set()))
        self._has_warned = False
        for fix in self.known:
            fix.app = _hand_back_scope if is_asgi else _hand_back_environ

    def fixed_environ(self, environ: dict[str, Any]) -> dict[str, Any]:
        environ = dict(environ)
        for fix in self.known:
            environ = fix(environ, None)
        return environ

    async def fixed_scope(self, scope: _Scope) -> _Scope:
        scopes = [dict(scope)]
        for fix in self.known:
            await fix(scopes[-1], None, scopes.append)
        return scopes[-1]

    def note_change(self, request: Request, address: object) -> None:
        """Logs, once, that unknown middleware gave the application another client's address."""
        if not self._has_warned and request.client_ip not in (None, address):
            self._has_warned = True
            logger.error(
                "Middleware inside Tidegate's changed the client's address from %s to %s, after "
                "the limits had counted the first. Put that middleware outside Tidegate's, or set "
                "trusted_proxies.",
                request.client_ip,
                address,
            )


def keep_additions(fixed: _Scope, original: _Scope) -> None:
    """Passes on to the application whatever `identify` stored in the request's copy."""
    for name, value in fixed.items():
        original.setdefault(name, value)


def _copies(app: Any, seen: set[int]) -> Iterator[Any]:
    outer = None
    for layer in layers(app):
        if id(layer) in seen:
            return
        seen.add(id(layer))
        if _is_known(type(layer)):
            yield copy.copy(layer)
        # An application that is reached through one of its methods has its middleware outside.
        elif getattr(outer, "__self__", None) is not layer:
            yield from _copies(getattr(layer, "wsgi_app", None), seen)
            for added in getattr(layer, "user_middleware", ()):
                if _is_known(added.cls):
                    yield added.cls(None, *added.args, **added.kwargs)
        outer = layer


def _is_known(kind: Any) -> bool:
    return any(base.__name__ in _KNOWN for base in getattr(kind, "__mro__", ()))


def _hand_back_environ(environ: dict[str, Any], _: object) -> dict[str, Any]:
    return environ


async def _hand_back_scope(scope: _Scope, _: object, keep: Callable[[_Scope], None]) -> None:
    keep(scope)
