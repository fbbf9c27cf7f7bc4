"""Keeps the SDK's locks, sockets and threads sound when the process forks.

A child does not learn of the fork from Python's hooks. uWSGI does not run them, and gunicorn runs
them before gevent has patched the locks that they would make. Instead, each way into the SDK
starts with:

    if not same_process[0]:
        notice_fork()

`same_process` is a page of memory that Linux fills with zeros in a forked child, so that costs no
system call. Where the kernel can't do so, the page stays zero, and process ids are compared.
"""

import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVarTuple

_MADV_WIPEONFORK = 18
# A connection that takes longer to open is waiting for the network, and holds no lock meanwhile.
_FORK_DELAY_SECONDS = 2.0
_POLL_SECONDS = 0.001

Arguments = TypeVarTuple("Arguments")


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


same_process = mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY)
if sys.platform == "linux":
    with suppress(OSError):
        same_process.madvise(_MADV_WIPEONFORK)
        same_process[0] = 1

_IS_WIPED = same_process[0]
_pid = os.getpid()
# Each process has a lock of its own, since a thread of its parent may hold the one it inherits.
_locks: dict[int, threading.RLock] = {}
_watchers: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_inherited: list[object] = []
# These two are polled, since a lock made before gevent's patch would block all of its threads.
_forking_pids: list[int] = []
"""This process's id, once for each fork under way. A child may inherit its parent's entries."""
_connecting: dict[object, tuple[int, float]] = {}
"""For each connection that is being opened, its thread and until when a fork waits for it."""


def notice_fork() -> None:
    """Calls each watcher's `_after_fork`, if this is the first call since a fork."""
    global _pid
    if same_process[0]:
        return
    pid = os.getpid()
    with _locks.get(pid) or _locks.setdefault(pid, threading.RLock()):
        if _pid != pid:
            _pid = pid
            for watcher in list(_watchers):
                watcher._after_fork()
            same_process[0] = _IS_WIPED


def watch_forks(watcher: ForkAware) -> None:
    notice_fork()  # A fork from before the watcher was made is not its concern.
    _watchers.add(watcher)


def abandon(inherited: object) -> None:
    """Keeps an object of the parent's event loop from ever being finalised in this child.

    Closing its socket here would also remove it from the epoll set that the parent still uses.
    """
    _inherited.append(inherited)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Keeps `os.fork` waiting while this thread opens a connection.

    OpenSSL and the name resolver take process-wide locks then. A child that inherited one as held
    would hang for ever in its own first connection.
    """
    claim = object()
    try:
        while True:
            _connecting[claim] = threading.get_ident(), time.monotonic() + _FORK_DELAY_SECONDS
            if os.getpid() not in _forking_pids:
                break
            del _connecting[claim]
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        _connecting.pop(claim, None)


def _wait_before_fork() -> None:
    """Waits until no other thread is connecting. Only the fork itself holds new connections up."""
    own_thread, give_up_at = threading.get_ident(), time.monotonic() + _FORK_DELAY_SECONDS
    while True:
        _forking_pids.append(os.getpid())
        ends = [until for thread, until in _connecting.copy().values() if thread != own_thread]
        if time.monotonic() >= min(max(ends, default=0), give_up_at):
            return
        _forking_pids.pop()
        time.sleep(_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_before_fork,
        after_in_parent=_forking_pids.pop,
        after_in_child=_forking_pids.clear,
    )


def run_thread(work: Callable[[], None]) -> None:
    """Runs a thread's work. Under gevent a forked child inherits the thread, and never ends it.

    `threading` has forgotten it by then, and would print a KeyError.
    """
    pid = os.getpid()
    work()
    if os.getpid() != pid:
        abandon(never := threading.Event())
        never.wait()


def when_dropped(
    owner: object, close: Callable[[*Arguments], None], *arguments: *Arguments
) -> "weakref.finalize[Any, Any]":
    """Calls `close` once `owner` is garbage. In a forked child, the arguments are abandoned."""
    pid = os.getpid()

    def close_own() -> None:
        if os.getpid() == pid:
            close(*arguments)
        else:
            abandon(arguments)

    finalizer = weakref.finalize(owner, close_own)
    finalizer.atexit = False
    return finalizer
