"""Runs a child's jobs, one at a time on one thread, under the kernel's limits."""

import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from tidegate._core.errors import TidegateError
from tidegate.guards._children import wire


def die_after(cpu_ms: float) -> None:
    """Has the kernel end this process after that much more CPU time, even inside C code."""
    signal.setitimer(signal.ITIMER_PROF, cpu_ms / 1000)


def serve(module: str, memory_bytes: int) -> None:
    """Runs the generator functions of `module` on request, until the caller goes away."""
    jobs = import_module(module)
    # An ignored or blocked signal is inherited, and would disarm `die_after`.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # A core file would store the customer's data.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        inherited, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if inherited == resource.RLIM_INFINITY or inherited > memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    with socket.socket(fileno=0) as connection, suppress(ConnectionError):
        try:
            while True:
                _run_job(connection, jobs)
        except MemoryError:
            os._exit(wire.OUT_OF_MEMORY_STATUS)


def _run_job(connection: socket.socket, jobs: ModuleType) -> None:
    job, arguments = wire.receive(connection)
    ending: tuple[int, object] = (wire.DONE, None)
    try:
        for item in getattr(jobs, job)(*arguments):
            wire.send(connection, (wire.ITEM, item))
    except TidegateError as error:
        ending = (wire.ERROR, (error.code, error.message, error.details))
    signal.setitimer(signal.ITIMER_PROF, 0)
    wire.send(connection, ending)
