"""The gates: where an application asks whether a call may go ahead."""

from typing import Self

from tidegate._core.operations import OnFailure
from tidegate._core.verdict import Verdict
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS
from tidegate._counters.store import Health, run_soon
from tidegate._sdk.arguments import GivenLimits, read_check
from tidegate._sdk.backend import Backend


class BaseGate:
    def __init__(
        self,
        url: str = "memory://",
        *,
        namespace: str = "default",
        on_failure: OnFailure = "open",
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        secret_key: str | None = None,
        project_id: str | None = None,
        env: str = "live",
    ) -> None:
        """Makes a gate that counts at `url`. Nothing connects until the first check.

        `namespace` keeps applications that share a Redis apart. When the store fails or takes
        longer than `timeout` seconds, `on_failure` lets checks pass (`open`), refuses them
        (`closed`) or counts them in this process (`local`).

        A Tidegate server's URL needs `secret_key` and `project_id`, which default to
        TIDEGATE_SECRET_KEY and TIDEGATE_PROJECT_ID. Any other URL ignores them, and `env`.
        """
        self._backend = Backend(url, namespace, on_failure, timeout, secret_key, project_id, env)

    def health(self) -> Health:
        """Says whether checks are being counted, since when not, and how many were missed."""
        return self._backend.store.health()


class Gate(BaseGate):
    """Checks limits, blocking. One gate serves every thread, and survives a fork."""

    def check(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
    ) -> Verdict:
        """Charges `cost` to all of `limits`, or to none. Cost 0 only looks."""
        backend = self._backend
        result = backend.store.run(read_check(backend, limits, key, tenant, cost))
        return Verdict(result.allowed, result.metered, result.now_ms, result)

    def close(self) -> None:
        self._backend.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncGate(BaseGate):
    """Checks limits without blocking. One gate serves every event loop, and survives a fork."""

    async def check(
        self,
        limits: GivenLimits,
        *,
        key: str | None = None,
        tenant: str | None = None,
        cost: int = 1,
    ) -> Verdict:
        """Charges `cost` to all of `limits`, or to none. Cost 0 only looks."""
        backend = self._backend
        result = await run_soon(backend.store, read_check(backend, limits, key, tenant, cost))
        return Verdict(result.allowed, result.metered, result.now_ms, result)

    async def aclose(self) -> None:
        await self._backend.store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
