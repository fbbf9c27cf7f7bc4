"""Defines `@throttle` for Django's views, and finds the throttles of a request's view."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from django.conf import settings
from django.core.handlers.base import BaseHandler
from django.urls import (
    LocalePrefixPattern,
    Resolver404,
    ResolverMatch,
    URLResolver,
    get_resolver,
    resolve,
)
from django.utils import translation

from tidegate._core.policy.templates import ANY_METHOD, METHODS
from tidegate._sdk.enforcement.handlers import (
    declared_for,
    declared_for_request,
    dispatches_by_method,
    ninja_operation,
)
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.routers import Lookup, recognisers
from tidegate._sdk.enforcement.throttle_entries import GivenCost, GivenRate, GivenRefunds, Per, When
from tidegate._sdk.enforcement.throttles import (
    Declared,
    Handler,
    Throttle,
    make_throttle,
)


def throttle(
    rate: GivenRate = None,
    *,
    per: Per = "ip",
    cost: GivenCost = 1,
    when: When = None,
    refund_on: GivenRefunds = None,
) -> Callable[[Handler], Handler]:
    """Returns a decorator that limits a view, a view class or one of its methods.

    `rate` is a rate such as `"5/minute"`, and `per` says what to count it by: `"ip"`, `"key"` or
    `"tenant"`. `cost` is what a request spends of the caller's plan. A response whose status is in
    `refund_on` is not charged. If `when` returns false, the throttle is skipped.

    `rate`, `per`, `cost` and `when` may each be a function of the request, sync or async. The
    middleware does the counting, so it must be installed.
    """
    return make_throttle(rate, per, cost, when, refund_on, routed_by_decorator=False)


def look_up(request: Request) -> Declared | None:
    if not Throttle.made:
        return None
    match = _resolve(request, request.alias or path_without_format(request) or request.path)
    if match is None:
        return None
    # A function takes every method, so they share one counter.
    method = request.method if dispatches_by_method(match.func) else ANY_METHOD
    return declared_for_request(match.func, method, f"/{match.route}")


def parses_body(request: Request) -> bool:
    """Says whether the view is Django Ninja's and has a body model, which it reads as JSON."""
    match = _resolve(request, request.path)
    operation = match and ninja_operation(match.func, request.method)
    models = operation.models if operation else ()
    return any(model.__ninja_param_source__ == "body" for model in models)


def path_without_format(request: Request) -> str | None:
    """Returns `/items/` for `/items.json`, if both reach one view, as in REST framework."""
    stem, dot, suffix = request.path.removesuffix("\n").removesuffix("/").rpartition(".")
    match = _resolve(request, request.path) if dot and "/" not in suffix else None
    if match is None or suffix not in match.kwargs.values():
        return None
    for path in (f"{stem}/", stem):
        if (plain := _resolve(request, path)) is not None and plain.func is match.func:
            return path
    return None


def all_declared() -> Iterator[Declared]:
    """Yields what each throttle in the project's URLconf declares. This imports the URLconf."""
    if getattr(settings, "ROOT_URLCONF", None):
        yield from _declared_in(get_resolver(), "/")


def _declared_in(resolver: URLResolver, prefix: str) -> Iterator[Declared]:
    for entry in resolver.url_patterns:
        is_language = isinstance(entry.pattern, LocalePrefixPattern)
        template = prefix if is_language else prefix + str(entry.pattern).removeprefix("^")
        if isinstance(entry, URLResolver):
            yield from _declared_in(entry, template)
            continue
        for method in METHODS if dispatches_by_method(entry.callback) else [ANY_METHOD]:
            if declared := declared_for(entry.callback, method, template):
                yield declared


def _resolve(request: Request, path: str) -> ResolverMatch | None:
    # i18n_patterns match only in the path's language, which LocaleMiddleware may set later.
    language = translation.get_language_from_path(path)
    try:
        with translation.override(language) if language else nullcontext():
            match = resolve(path, getattr(request.raw, "urlconf", None))
    except Resolver404:
        return None
    if language:
        match.route = match.route.removeprefix(f"{language}/")
    return match


def _recognise(app: Any) -> Lookup | None:
    return look_up if isinstance(app, BaseHandler) else None


recognisers.append(_recognise)
