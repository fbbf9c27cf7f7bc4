"""Checks the options that every framework's adapter takes, and joins an enforcer to a store."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterable, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from tidegate._core.addresses import parse_networks
from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import BUILT_IN_POLICY, Caller, Policy
from tidegate._core.policy.fields import advice
from tidegate._counters.forks import notice_fork, same_process
from tidegate._sdk.backend import Backend
from tidegate._sdk.enforcement.compiled_policy import refuse_unfit
from tidegate._sdk.enforcement.custom_refusals import CUSTOM_ANSWER, CustomRefusals, error_of
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.functions import Condition
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.read_key import with_read_key
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.responses import Answer, EncodedAnswer, Refusals, encode_headers
from tidegate._sdk.enforcement.steps import run_async, run_blocking
from tidegate._sdk.enforcement.throttle_entries import OfRequest
from tidegate._sdk.enforcement.throttles import Declared
from tidegate._sdk.enforcement.under_test import EnforcementUnderTest
from tidegate._sdk.gates import BaseGate, Gate
from tidegate._sdk.stand_ins import StandIn

if TYPE_CHECKING:
    from tidegate._sdk.remote.enforcement import ServerSide

_Response = tuple[int, Any, Any] | None


class Options(TypedDict, total=False):
    """The options that the middleware takes in every framework. Each may be left out."""

    gate: BaseGate | None
    """Where to count. By default, in this process's memory."""
    policy: Policy | str | os.PathLike[str] | None
    """A `Policy`, or its file's path. By default, the server's policy or the built-in one."""
    identify: Callable[[Request], Caller | Awaitable[Caller | None] | None] | None
    """A function from a request to its `Caller`, or to None for address limits only."""
    api_keys: bool
    """Whether to verify a server's API keys, in place of `identify`."""
    read_key: OfRequest[str | None] | None
    """With `api_keys`, a function from a request to its key, or to None for the usual headers."""
    exempt_when: OfRequest[object] | None
    """A function of the request. If it returns True, the request is not counted."""
    on_refusal: Callable[[Request, TidegateError], _Response | Awaitable[_Response]] | None
    """A function from a request and its error to `(status, headers, body)`, or None for the usual.
    """
    trusted_proxies: Collection[str] | None
    """The proxies whose X-Forwarded-For is believed: addresses, CIDR ranges or `"unix"`."""
    max_json_bytes: int | None
    """The largest JSON body, by default 5 MB. None lifts the cap."""
    cors_origins: Collection[str] | None
    """The origins whose pages may always read a refusal, or `"*"` for all."""


class Enforcement:
    """The part of the middleware that every framework shares."""

    def __init__(self, **options: Unpack[Options]) -> None:
        for name in sorted(options.keys() - Options.__annotations__.keys()):
            raise invalid(name, f"is not an option; {advice(name, Options.__annotations__)}")
        gate, identify = options.get("gate") or Gate(), options.get("identify")
        if not isinstance(gate, BaseGate):
            raise invalid("gate", "must be a Gate or an AsyncGate, such as Gate('redis://…')")
        if identify is not None and not callable(identify):
            raise invalid("identify", "must be a function from a request to a Caller or None")
        most = options.get("max_json_bytes", MAX_JSON_BYTES)
        if most is not None and (type(most) is not int or most < 1):
            raise invalid("max_json_bytes", "must be a number of bytes above 0, or None for no cap")
        try:
            proxies = parse_networks(_strings("trusted_proxies", options.get("trusted_proxies")))
        except ValueError as problem:
            raise invalid("trusted_proxies", str(problem)) from None
        self._backend = backend = gate._backend
        policy, api_keys = read_policy(options.get("policy")), _api_keys(options, backend)
        origins = _strings("cors_origins", options.get("cors_origins"))

        self.refusals = Refusals(origin.strip().lower().rstrip("/") for origin in origins)
        on_refusal, exempt_when = options.get("on_refusal"), options.get("exempt_when")
        self.custom = None if on_refusal is None else CustomRefusals(on_refusal)
        exemption = None if exempt_when is None else Condition("exempt_when", exempt_when)
        self._fixed_policy = policy if backend.server else policy or BUILT_IN_POLICY
        """None if the policy comes from a server's feed."""
        self._server = server = _server_side(backend, policy, api_keys)
        self._api_keys = api_keys
        find_caller = server.identifying(identify) if server else identify
        if find_caller is not None and (read_key := options.get("read_key")) is not None:
            find_caller = with_read_key(find_caller, read_key)
        self._make_enforcer = partial(
            Enforcer,
            namespace=backend.namespace,
            policy=server.policy if server else lambda: policy or BUILT_IN_POLICY,
            identify=find_caller,
            exempt_when=exemption,
            trusted_proxies=proxies,
            max_json_bytes=most,
            on_outcome=server.record if server else None,
            backend=backend,
        )
        self._enforcer = self._make_enforcer()
        self._last_test: EnforcementUnderTest | None = None

    def refuse_unfit(self, declared: Iterable[Declared]) -> None:
        """Raises if a throttle takes a check past its bounds. A server's policy is tried later."""
        if self._fixed_policy is not None:
            refuse_unfit(self._fixed_policy, (each.route for each in declared))
        elif self._server is not None:
            self._server.watch(each.route for each in declared)

    def decide(
        self, request: Request, declared: Declared | None, body_exceeds: Callable[[int], bool]
    ) -> Outcome:
        if not same_process[0]:
            notice_fork()
        if (stand_in := self._backend.stand_in) is not None:
            return self._under_test(stand_in).decide(request, declared, body_exceeds)
        if self._backend.may_count_alone:
            self._backend.look_for_other_workers()
        steps = self._enforcer.steps(request, declared)
        if self._server is not None:
            return self._server.run_blocking(steps, body_exceeds)
        return run_blocking(steps, self._backend.store, body_exceeds)

    def decide_async(
        self,
        request: Request,
        declared: Declared | None,
        body_exceeds: Callable[[int], Awaitable[bool]],
    ) -> Awaitable[Outcome]:
        if not same_process[0]:
            notice_fork()
        if (stand_in := self._backend.stand_in) is not None:
            return self._under_test(stand_in).decide_async(request, declared, body_exceeds)
        if self._backend.may_count_alone:
            self._backend.look_for_other_workers()
        steps = self._enforcer.steps(request, declared)
        if self._server is not None:
            return self._server.run_async(steps, body_exceeds)
        return run_async(steps, self._backend.store, body_exceeds)

    def answer(self, request: Request, outcome: Outcome) -> Answer:
        """Returns the response to a request that was refused."""
        usual = self.refusals.answer(outcome, request.headers.origin)
        return self.custom.answer(request, error_of(outcome), usual) if self.custom else usual

    async def custom_answer_async(self, request: Request, outcome: Outcome) -> EncodedAnswer:
        assert self.custom is not None
        usual = self.refusals.answer(outcome, request.headers.origin)
        status, headers, body = await self.custom.answer_async(request, error_of(outcome), usual)
        return status, encode_headers(headers), body

    def leave_custom_answer(self, request: Request, place: MutableMapping[str, Any]) -> None:
        """Lets a framework's error handler give the refusal of a `reserve` to `on_refusal`."""
        if self.custom is not None:
            place[CUSTOM_ANSWER] = partial(self.custom.answer, request)

    async def shut_down(self) -> None:
        if self._server is not None:
            await self._server.shut_down()

    def _under_test(self, stand_in: StandIn) -> EnforcementUnderTest:
        found = self._last_test
        if found is None or found.stand_in is not stand_in:
            server = self._backend.server
            feed = None if server is None else server.feed(with_keys=self._api_keys)
            found = self._last_test = EnforcementUnderTest(
                stand_in, self._make_enforcer, self._fixed_policy, feed, self._api_keys
            )
        return found


def _api_keys(options: Options, backend: Backend) -> bool:
    wanted = options.get("api_keys", False)
    if not isinstance(wanted, bool):
        raise invalid("api_keys", "must be True or False")
    if wanted and backend.server is None:
        raise invalid("api_keys", "needs a gate with the URL of the Tidegate server that has them")
    if not wanted and options.get("read_key") is not None:
        raise invalid("read_key", "needs api_keys=True; to verify keys yourself, use identify")
    for name in ("identify", "policy"):
        if wanted and options.get(name) is not None:
            raise invalid("api_keys", f"can't go with {name}: the server knows keys and policy")
    return wanted


def _server_side(backend: Backend, policy: Policy | None, api_keys: bool) -> "ServerSide | None":
    if backend.server is None:
        return None
    from tidegate._sdk.remote.enforcement import ServerSide

    return ServerSide(backend.server, backend.namespace, policy, api_keys)


def read_policy(given: object) -> Policy | None:
    if isinstance(given, str | os.PathLike):
        return Policy.load(given)
    if given is not None and not isinstance(given, Policy):
        raise invalid("policy", "must be a path or a Policy; for a dict, use Policy.from_dict")
    return given


def _strings(place: str, given: object) -> list[str]:
    """Reads a list of strings. One string, as from an environment variable, is split at commas."""
    if isinstance(given, str):
        return given.split(",")
    # Options are read more than once, and an iterator would be empty the second time.
    if given is not None and not isinstance(given, Collection):
        raise invalid(place, "must be a list of strings")
    return [str(item) for item in given or ()]
