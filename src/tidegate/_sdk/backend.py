"""Opens what a gate counts on. A gate shares it with any middleware that is given the gate."""

import logging
import math
import os
import weakref
from typing import TYPE_CHECKING, get_args

from tidegate._core.errors import invalid
from tidegate._core.operations import OnFailure
from tidegate._core.subjects import library_namespace
from tidegate._counters.failover import Failover
from tidegate._counters.forks import watch_forks
from tidegate._counters.memory import MemoryStore
from tidegate._counters.opening import open_store
from tidegate._counters.store import DirectStore
from tidegate._sdk.hosting import pauses_threads, worker_count
from tidegate._sdk.leases import LeaseKeeper
from tidegate._sdk.stand_ins import StandIn

if TYPE_CHECKING:
    from tidegate._sdk.remote.store import RemoteStore

_MOST_UNIT_WARNINGS = 1_000

logger = logging.getLogger("tidegate")

stand_ins: list[StandIn] = []
"""The stand-ins of the open `isolated()` and `disabled()` blocks. Every backend uses the last."""
_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()


class Backend:
    """A gate's store and namespace, made from the gate's options. Nothing connects yet."""

    def __init__(
        self,
        url: str,
        namespace: str,
        on_failure: OnFailure,
        timeout: float,
        secret_key: str | None,
        project_id: str | None,
        env: str,
    ) -> None:
        if not isinstance(url, str):
            raise invalid("url", "must be a string such as 'redis://127.0.0.1:6379'")
        if not isinstance(namespace, str):
            raise invalid("namespace", "must be a string")
        if on_failure not in get_args(OnFailure):
            raise invalid("on_failure", "must be 'open', 'closed' or 'local'")
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise invalid("timeout", "must be a number of seconds above 0")
        self.server: RemoteStore | None = None
        """The store again, if it is a Tidegate server."""
        if url.strip().lower().startswith(("http://", "https://")):
            # Only a server's gate pays to import urllib3.
            from tidegate._sdk.remote import link, store

            project = link.read_project(url, secret_key, project_id, env)
            self.server = store.RemoteStore(project, Failover(on_failure), timeout)
        self.store: DirectStore = self.server or open_store(url, on_failure, timeout)
        self.namespace = library_namespace(namespace)
        self.leases = LeaseKeeper()
        self._warned_units: set[str] = set()
        if pauses_threads() and not isinstance(self.store, MemoryStore):
            logger.error(
                "uWSGI runs without --enable-threads, so Tidegate's background work stops between "
                "requests. Requests will wait for it, and usage and recovery will be late."
            )
        self._created_in_pid = os.getpid()
        self._after_fork()
        watch_forks(self)
        self.stand_in: StandIn | None = None
        self._own = self.store, self.leases
        _backends.add(self)
        if stand_ins:
            self.use(stand_ins[-1])

    def _after_fork(self) -> None:
        self.may_count_alone = isinstance(self.store, MemoryStore)
        """While this is true, a check must first call `look_for_other_workers`."""

    def use(self, stand_in: StandIn | None) -> None:
        """Counts in a stand-in's store from now on, or with None in the gate's own again."""
        self._own = self.own_parts()
        self.store, self.leases = (stand_in.store, stand_in.leases) if stand_in else self._own
        self.stand_in = stand_in

    def own_parts(self) -> tuple[DirectStore, LeaseKeeper]:
        """Returns the gate's own store and leases, even while it has a stand-in."""
        return (self.store, self.leases) if self.stand_in is None else self._own

    def look_for_other_workers(self) -> None:
        """Warns if this process is one of several workers, each of which would count alone."""
        self.may_count_alone = False
        count = worker_count()
        if os.getpid() != self._created_in_pid if count is None else count > 1:
            logger.warning(
                "This memory:// gate runs in one of several worker processes. Each counts alone, "
                "so together they admit more than the limit. Give the gate a Redis URL."
            )

    def warn_of_missing(self, units: frozenset[str]) -> None:
        """Warns once for each unit whose limits a check skipped, since it may be a typo."""
        for unit in units - self._warned_units:
            if len(self._warned_units) < _MOST_UNIT_WARNINGS:
                self._warned_units.add(unit)
                logger.warning(
                    "A check gave no amount of %s, so its limits on that unit were skipped. "
                    "To count them, pass amounts={%r: …}.",
                    unit,
                    unit,
                )


def add_stand_in(stand_in: StandIn) -> None:
    stand_ins.append(stand_in)
    _use_last_stand_in()


def remove_stand_in(stand_in: StandIn) -> None:
    stand_ins.remove(stand_in)
    _use_last_stand_in()


def _use_last_stand_in() -> None:
    for backend in list(_backends):
        backend.use(stand_ins[-1] if stand_ins else None)
