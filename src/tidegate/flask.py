"""Rate limits for Flask."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain
from typing import Any, Unpack

import flask
from flask import Blueprint, Flask, Response
from werkzeug.exceptions import BadRequest, BadRequestKeyError, HTTPException
from werkzeug.routing import RoutingException, Rule

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy.templates import METHODS
from tidegate._sdk.enforcement.custom_refusals import CUSTOM_ANSWER
from tidegate._sdk.enforcement.handlers import declared_for, declared_for_request
from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.outcome import ReserveRefused
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.responses import (
    Answer,
    Refusals,
    error_answer,
    invalid_input,
    invalid_model,
)
from tidegate._sdk.enforcement.routers import Lookup, recognisers
from tidegate._sdk.enforcement.throttle_entries import GivenCost, GivenRate, GivenRefunds, Per, When
from tidegate._sdk.enforcement.throttles import (
    Declared,
    Handler,
    make_throttle,
    marks_on,
)
from tidegate.wsgi import RateLimitMiddleware

__all__ = ["Tidegate", "install_error_handlers", "throttle"]

_ON_BLUEPRINT = "_tidegate_decorators"


class Tidegate:
    """The Flask extension. Use `Tidegate(app, policy=…)`, or `Tidegate(policy=…).init_app(app)`.

    The usual options are `gate`, which says where to count, `policy`, and either `identify` or
    `api_keys`, which say who is calling. The others are `read_key`, `exempt_when`, `on_refusal`,
    `trusted_proxies`, `max_json_bytes` and `cors_origins`.

    A view finds the caller and the verdict in `request.environ["tidegate"]`.
    """

    def __init__(self, app: Flask | None = None, **options: Unpack[Options]) -> None:
        self._options = options
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Adds the middleware to `app`, as an application factory needs. A repeat does nothing."""
        if app.extensions.get("tidegate") is not self:
            app.extensions["tidegate"] = self
            middleware = RateLimitMiddleware(app.wsgi_app, **self._options)
            app.wsgi_app = middleware  # type: ignore[method-assign]
            _check_each_rule(app, middleware._enforcement)
            # Flask would log the refusal of a view's `reserve` as an unhandled exception.
            refuse = partial(_refuse, middleware._enforcement.refusals)
            app.register_error_handler(ReserveRefused, refuse)


def throttle(
    rate: GivenRate = None,
    *,
    per: Per = "ip",
    cost: GivenCost = 1,
    when: When = None,
    refund_on: GivenRefunds = None,
) -> Callable[[Handler], Handler]:
    """Returns a decorator that limits a view, a view class, a method or a blueprint's views.

    `rate` is a rate such as `"5/minute"`, and `per` says what to count it by: `"ip"`, `"key"` or
    `"tenant"`. `cost` is what a request spends of the caller's plan. A response whose status is in
    `refund_on` is not charged. If `when` returns false, the throttle is skipped.

    `rate`, `per`, `cost` and `when` may each be a function of the request, sync or async. The
    middleware does the counting, so it must be installed.
    """
    group = Blueprint, _throttle_blueprint
    return make_throttle(rate, per, cost, when, refund_on, routed_by_decorator=True, group=group)


def install_error_handlers(app: Flask) -> None:
    """Makes `app` answer errors in Tidegate's format.

    Flask's and pydantic's validation errors get a 400 with `details.fieldErrors`. A `TidegateError`
    that a view raises gets its own status and code.
    """
    app.register_error_handler(TidegateError, _respond)
    app.register_error_handler(BadRequest, _bad_request)
    with suppress(ModuleNotFoundError):
        from pydantic import ValidationError

        app.register_error_handler(ValidationError, lambda e: _respond(invalid_model(e.errors())))


def _throttle_blueprint(blueprint: Blueprint, decorator: Callable[[], None]) -> None:
    vars(blueprint).setdefault(_ON_BLUEPRINT, []).append(decorator)
    # This hook fails a request that no middleware has counted. Flask takes none after registering.
    with suppress(AssertionError):
        blueprint.before_request(lambda: decorator())


def _of_blueprints(app: Flask, endpoint: str) -> tuple[Any, ...]:
    """Returns the throttles on an endpoint's blueprint, and on those that it is nested in."""
    names = accumulate(endpoint.split(".")[:-1], "{}.{}".format)
    return tuple(chain(*(getattr(app.blueprints.get(name), _ON_BLUEPRINT, ()) for name in names)))


def _declared(app: Flask, rule: Rule, method: str) -> Declared | None:
    view = app.view_functions.get(rule.endpoint)
    return declared_for(view, method, rule.rule, _of_blueprints(app, str(rule.endpoint)))


def _check_each_rule(app: Flask, enforcement: Enforcement) -> None:
    """Checks each throttle against the policy as its rule is added. Flask has no start-up event."""
    add_url_rule, before_request = app.add_url_rule, app.before_request

    def check(rules: Iterable[Rule]) -> None:
        enforcement.refuse_unfit(
            declared
            for rule in rules
            # Flask adds OPTIONS by itself, so an error should name it last.
            for method in sorted(rule.methods or (), key=lambda name: (name == "OPTIONS", name))
            if (declared := _declared(app, rule, method))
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
        shared = _of_blueprints(app, str(endpoint))
        if any(declared_for(view_func, method, rule, shared) for method in METHODS):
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
    return _response(error, error_answer(error))


def _refuse(refusals: Refusals, error: ReserveRefused) -> Response:
    return _response(error, refusals.answer_error(error, flask.request.headers.get("Origin")))


def _response(error: TidegateError, answer: Answer) -> Response:
    if isinstance(error, ReserveRefused) and (custom := flask.request.environ.get(CUSTOM_ANSWER)):
        answer = custom(error, answer)
    return Response(answer.body, answer.status, answer.headers)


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
    view, shared = app.view_functions.get(rule.endpoint), _of_blueprints(app, str(rule.endpoint))
    return declared_for_request(view, request.method, rule.rule, shared)


recognisers.append(_recognise)
