"""Tells objects that hold locks, sockets or threads that they are now in a forked process.

Python's fork hooks are not used. uWSGI does not run them, and gunicorn runs them before gevent has
patched the locks that they would make. Instead, each way into the SDK starts with:

    if not same_process[0]:
        notice_fork()

`same_process` is a page of memory that Linux fills with zeros in a forked child, so that costs no
system call. Where the kernel can't do so, the page stays zero, and process ids are compared.
"""

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVarTuple

_MADV_WIPEONFORK = 18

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
