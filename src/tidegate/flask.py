"""Rate limits for Flask."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Unpack

import flask
from flask import Flask, Response
from werkzeug.exceptions import BadRequest, BadRequestKeyError, HTTPException
from werkzeug.routing import RoutingException, Rule

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy.templates import METHODS
from tidegate._sdk.enforcement.handlers import declared_for, declared_for_request
from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.outcome import ReserveRefused
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.responses import Refusals, error_answer, invalid_input, invalid_model
from tidegate._sdk.enforcement.routers import Lookup, recognisers
from tidegate._sdk.enforcement.throttles import (
    Declared,
    GivenRefunds,
    Handler,
    Per,
    make_throttle,
    marks_on,
)
from tidegate.wsgi import RateLimitMiddleware

__all__ = ["Tidegate", "install_error_handlers", "throttle"]


class Tidegate:
    """The extension: `Tidegate(app, policy=…)`, or `Tidegate(policy=…).init_app(app)`."""

    def __init__(self, app: Flask | None = None, **options: Unpack[Options]) -> None:
        self._options = options
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if app.extensions.get("tidegate") is not self:
            app.extensions["tidegate"] = self
            middleware = RateLimitMiddleware(app.wsgi_app, **self._options)
            app.wsgi_app = middleware  # type: ignore[method-assign]
            _check_each_rule(app, middleware._enforcement)
            # Flask would log the refusal of a view's `reserve` as an unhandled exception.
            refuse = partial(_refuse, middleware._enforcement.refusals)
            app.register_error_handler(ReserveRefused, refuse)


def throttle(
    rate: str | None = None, *, per: Per = "ip", cost: int = 1, refund_on: GivenRefunds = None
) -> Callable[[Handler], Handler]:
    """Limit a view, a view class or one of its methods, as an entry in `routes` would."""
    return make_throttle(rate, per, cost, refund_on, routed_by_decorator=True)


def install_error_handlers(app: Flask) -> None:
    """Answer Flask's and pydantic's validation errors with 400 and `details.fieldErrors`.

    A TidegateError that a view raises is answered in kind.
    """
    app.register_error_handler(TidegateError, _respond)
    app.register_error_handler(BadRequest, _bad_request)
    with suppress(ModuleNotFoundError):
        from pydantic import ValidationError

        app.register_error_handler(ValidationError, lambda e: _respond(invalid_model(e.errors())))


def _check_each_rule(app: Flask, enforcement: Enforcement) -> None:
    """Flask has no start-up event, so a throttle meets the policy as its rule is added."""
    add_url_rule, before_request = app.add_url_rule, app.before_request

    def check(rules: Iterable[Rule]) -> None:
        enforcement.refuse_unfit(
            declared
            for rule in rules
            # Flask adds OPTIONS by itself, so an error should name it last.
            for method in sorted(rule.methods or (), key=lambda name: (name == "OPTIONS", name))
            if (declared := declared_for(app.view_functions.get(rule.endpoint), method, rule.rule))
        )

    def check_hooks() -> None:
        for hook in chain(*app.before_request_funcs.values()):
            _unthrottled(hook)

    def add_and_check(
        rule: str, endpoint: str | None = None, view_func: Any = None, *args: Any, **options: Any
    ) -> None:
        add_url_rule(rule, endpoint, view_func, *args, **options)
        check_hooks()  # A blueprint's hooks are added just before its rules.
        # Listing the rules sorts them all, which only a throttled view should cost.
        if any(declared_for(view_func, method, rule) for method in METHODS):
            check(each for each in app.url_map.iter_rules() if each.rule == rule)

    check(app.url_map.iter_rules())
    check_hooks()
    app.before_request = lambda f: before_request(_unthrottled(f))  # type: ignore[method-assign]
    app.add_url_rule = add_and_check  # type: ignore[method-assign]


def _unthrottled(hook: Handler) -> Handler:
    if marks_on(hook):
        raise invalid("throttle", "can't go on a before_request function; decorate the views")
    return hook


def _respond(error: TidegateError) -> Response:
    status, headers, body = error_answer(error)
    return Response(body, status, headers)


def _refuse(refusals: Refusals, error: ReserveRefused) -> Response:
    status, headers, body = refusals.answer_error(error, flask.request.headers.get("Origin"))
    return Response(body, status, headers)


def _bad_request(error: BadRequest) -> Response:
    if isinstance(error, BadRequestKeyError) and error.args:
        return _respond(invalid_input([(error.args[:1], "is required")]))
    return _respond(invalid_input([((), str(error.description))]))


def _recognise(app: Any) -> Lookup | None:
    return partial(_look_up, app) if isinstance(app, Flask) else None


def _look_up(app: Flask, request: Request) -> Declared | None:
    if "wsgi.version" not in request.raw:  # Behind an ASGI bridge, Flask needs its own middleware.
        return None
    try:
        adapter = app.create_url_adapter(app.request_class(request.raw, populate_request=False))
        assert adapter is not None
        rule, _ = adapter.match(return_rule=True)
    except (HTTPException, RoutingException):
        return None
    return declared_for_request(app.view_functions.get(rule.endpoint), request.method, rule.rule)


recognisers.append(_recognise)
