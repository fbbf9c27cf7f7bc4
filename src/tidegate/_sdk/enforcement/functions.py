"""Calls the functions that an application gives as options, or to `@throttle`.

One that raises, or returns something that it may not, is logged by name and never passes silently.
"""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Generator, Sized
from traceback import walk_stack
from typing import Any, Generic, TypeVar

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import Caller
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.steps import Await, Step

T = TypeVar("T")

_FAILED = "The request could not be checked. The application's log has the cause."
_PLAIN_RESULTS = frozenset((bool, int, str, tuple, type(None)))
_TRUE_OR_FALSE = (type(None), int, Sized, re.Match, Caller)
_WORDS_FOR_FALSE = ("false", "no", "off", "0")
_NOT_THE_FRAMEWORKS = (
    " It is given Tidegate's request, which has method, path, headers, client_ip and caller. The "
    "framework's own scope, environ or HttpRequest is in request.raw."
)

logger = logging.getLogger("tidegate")


class WrongResult(Exception):
    """Its message completes the sentence "The function…". It must not repeat a secret."""


def wrong_type(value: object, wanted: str) -> WrongResult:
    return WrongResult(f"must return {wanted}, not {_described(value)}")


def _described(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


class Function(Generic[T]):
    """An application's function, sync or async. `read` checks its result, or raises WrongResult.

    Each way of calling it logs any failure, and then raises INTERNAL.
    """

    def __init__(
        self,
        role: str,
        function: Any,
        read: Callable[[Any], T],
        parameters: tuple[str, ...] = ("request",),
    ) -> None:
        if not (callable(function) and _takes(function, parameters)):
            raise invalid(role, f"must be a function that takes ({', '.join(parameters)})")
        self._role, self._function, self._read = role, function, read

    def call(self, *arguments: Any) -> T | Awaitable[T]:
        try:
            value = self._function(*arguments)
            if type(value) not in _PLAIN_RESULTS and inspect.isawaitable(value):
                return self._finish(value)
            return self._read(value)
        except Exception as error:
            raise self.failure(error) from None

    def steps(self, *arguments: Any) -> Generator[Step, Any, T]:
        """Calls it as one of the enforcer's steps."""
        result: Any = self.call(*arguments)
        if inspect.iscoroutine(result):
            result = yield Await(result)
            if isinstance(result, TidegateError):
                raise result
        return result  # type: ignore[no-any-return]

    def failure(self, error: Exception) -> TidegateError:
        """Logs the error, and returns the one to answer the request with."""
        name = _name_of(self._function)
        if isinstance(error, WrongResult):
            logger.error("The %s function %s %s.", self._role, name, error)
        else:
            is_mistaken = isinstance(error, AttributeError) and isinstance(error.obj, Request)
            hint = _NOT_THE_FRAMEWORKS * is_mistaken
            logger.error("The %s function %s raised.%s", self._role, name, hint, exc_info=error)
        return TidegateError("INTERNAL", _FAILED)

    async def _finish(self, pending: Awaitable[Any]) -> T:
        try:
            return self._read(await pending)
        except Exception as error:
            raise self.failure(error) from None


class Condition(Function[bool]):
    """A function whose result is read as `if` reads it, such as a header's value or None.

    The first result that is not a bool is logged, since it may come from a forgotten `return`.
    """

    def __init__(self, role: str, function: Any) -> None:
        super().__init__(role, function, self._truth_of)
        self._has_warned = False

    def _truth_of(self, value: object) -> bool:
        if type(value) is bool:
            return value
        # Any other object is always true, as is a function that was meant to be called.
        if not isinstance(value, _TRUE_OR_FALSE):
            raise wrong_type(value, "True or False")
        if isinstance(value, str) and value.strip().lower() in _WORDS_FOR_FALSE:
            raise WrongResult(f"must return True or False, since {value.strip()!r} would be true")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The %s function %s returned %s, which counts as %s. If that is what you meant, "
                "wrap its result in bool().",
                *(self._role, _name_of(self._function), _described(value), bool(value)),
            )
        return bool(value)


def read_text(value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise wrong_type(value, "a string or None")
    return None if value is None else str.__str__(value)


def is_being_decorated(function: Any) -> bool:
    """Says whether the function's own definition is running, as it is under a bare `@throttle`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or code.co_name == "<lambda>":
        return False
    last_line = max(line or 0 for *_, line in code.co_lines())
    return any(
        code.co_firstlineno <= line <= last_line and code in frame.f_code.co_consts
        for frame, line in walk_stack(inspect.currentframe())
    )


def _takes(function: Callable[..., Any], parameters: tuple[str, ...]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some callables that are written in C have none.
        return True
    try:
        signature.bind(*parameters)
    except TypeError:
        return False
    return True


def _name_of(function: Any) -> str:
    """Adds the place where it is defined, since every lambda has the same name."""
    function = inspect.unwrap(getattr(function, "func", function))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} ({code.co_filename}, line {code.co_firstlineno})"
