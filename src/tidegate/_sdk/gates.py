"""The gates: where an application asks whether a call may go ahead."""

import asyncio
import math
import os
from typing import TYPE_CHECKING, Self, get_args

from tidegate._core.errors import invalid
from tidegate._core.subjects import library_space
from tidegate._core.terms import OnFailure
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Failover
from tidegate._counters.forks import watch_forks
from tidegate._counters.memory import MemoryStore
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS, open_store
from tidegate._counters.store import Health, Store
from tidegate._sdk.arguments import Limits, read_arguments
from tidegate._sdk.remote.project import is_server_url, read_project
from tidegate._sdk.workers import warn_if_one_of_several

if TYPE_CHECKING:
    from tidegate._sdk.remote.store import RemoteStore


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
        """Nothing connects until the first check.

        `namespace` keeps applications that share a Redis apart. When the store fails or takes
        longer than `timeout` seconds, `on_failure` lets checks pass (`open`), refuses them
        (`closed`) or counts them in this process (`local`).

        A Tidegate server's URL needs `secret_key` and `project_id`, which default to
        TIDEGATE_SECRET_KEY and TIDEGATE_PROJECT_ID. Any other URL ignores them, and `env`.
        """
        if not isinstance(url, str):
            raise invalid("url", "must be a string such as 'redis://127.0.0.1:6379'")
        if not isinstance(namespace, str):
            raise invalid("namespace", "must be a string")
        if on_failure not in get_args(OnFailure):
            raise invalid("on_failure", "must be 'open', 'closed' or 'local'")
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise invalid("timeout", "must be a number of seconds above 0")
        self._server: RemoteStore | None = None
        if is_server_url(url):
            from tidegate._sdk.remote import store  # Only a server's gate pays to import urllib3.

            project = read_project(url, secret_key, project_id, env)
            self._server = store.RemoteStore(project, Failover(on_failure), timeout)
        self._store: Store = self._server or open_store(url, on_failure, timeout)
        self._space = library_space(namespace)
        self._created_in_pid = os.getpid()
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._may_count_alone = isinstance(self._store, MemoryStore)

    def health(self) -> Health:
        """Whether checks are being counted, since when not, and how many were missed."""
        return self._store.health()

    def _look_for_other_workers(self) -> None:
        self._may_count_alone = False
        warn_if_one_of_several(self._created_in_pid)


class Gate(BaseGate):
    """Checks limits, blocking. One gate serves every thread, and survives a fork."""

    def check(
        self, limits: Limits, *, key: str | None = None, tenant: str | None = None, cost: int = 1
    ) -> Verdict:
        """Charge `cost` to all of `limits`, or to none. Cost 0 only looks."""
        terms, tenant, key = read_arguments(limits, key, tenant, cost)
        if self._may_count_alone:
            self._look_for_other_workers()
        return self._store.check(terms, self._space, tenant, key)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncGate(BaseGate):
    """Checks limits without blocking. One gate serves every event loop, and survives a fork."""

    async def check(
        self, limits: Limits, *, key: str | None = None, tenant: str | None = None, cost: int = 1
    ) -> Verdict:
        """Charge `cost` to all of `limits`, or to none. Cost 0 only looks."""
        terms, tenant, key = read_arguments(limits, key, tenant, cost)
        if self._may_count_alone:
            self._look_for_other_workers()
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._store.submit(terms, self._space, tenant, key, verdict)
        return await verdict

    async def aclose(self) -> None:
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
