"""Tells objects that hold locks or sockets when they wake up in a forked child."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watchers: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_inherited: list[object] = []


def watch_forks(watcher: ForkAware) -> None:
    _watchers.add(watcher)


def abandon(inherited: object) -> None:
    """Keep an object of the parent's event loop from ever being finalised in this child.

    Closing its socket here would also remove it from the epoll set that the parent still uses.
    """
    _inherited.append(inherited)


def _notify() -> None:
    for watcher in list(_watchers):
        watcher._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)
