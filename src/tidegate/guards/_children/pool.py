"""Runs guard jobs in a few reusable child processes, which the caller's threads share."""

import atexit
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidegate._core.errors import TidegateError
from tidegate._counters.forks import notice_fork, watch_forks
from tidegate.guards._admission import busy
from tidegate.guards._bounds import MAX_CHILDREN_PER_KIND
from tidegate.guards._children import wire
from tidegate.guards._deadline import Deadline

_PROGRAM = Path(__file__).with_name("main.py")
_ENDED_BY_INPUT = (wire.OUT_OF_MEMORY_STATUS, -signal.SIGPROF, -signal.SIGSEGV)


class Overrun(Exception):
    """The job's input used up the child's CPU time or memory. `items` came before that."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


def _python() -> str:
    """Returns this Python's program. In a server that embeds Python, `sys.executable` is not it."""
    if sys.orig_argv or "python" in Path(sys.executable or "").name.lower():
        return sys.executable
    name = f"python{sysconfig.get_python_version()}{sys.abiflags}"
    for folder in (Path(sys.base_exec_prefix, "bin"), sysconfig.get_config_var("BINDIR")):
        if (program := Path(folder, name)).is_file():
            return str(program)
    message = f"Guards run in a child process, and can't find {name}. Set sys.executable to it."
    raise TidegateError("INTERNAL", message)


class _Child:
    def __init__(self, module: str, memory_bytes: int) -> None:
        command = [_python(), "-SP", "-Wignore", str(_PROGRAM), module, str(memory_bytes)]
        self.connection, theirs = socket.socketpair()
        try:
            # In a session of its own, a Ctrl-C meant for the caller doesn't reach it.
            self.process = subprocess.Popen(
                [*command, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            self.connection.close()
            raise
        finally:
            theirs.close()

    def end(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()

    def disown(self) -> None:
        """Drops a forked process's copy, and leaves the child to its real parent."""
        self.connection.close()
        self.process.returncode = 0


class Pool:
    """Runs the jobs of `module` in children, which start on demand and end with the caller."""

    def __init__(self, module: str, memory_bytes: int) -> None:
        self._module, self._memory_bytes = module, memory_bytes
        self._children: set[_Child] = set()
        self._after_fork()
        watch_forks(self)
        atexit.register(self._end_idle)

    def run(self, job: str, arguments: tuple[object, ...], deadline: Deadline) -> list[Any]:
        """Returns all that the job yields. Raises its TidegateError, Overrun or GUARDS_BUSY."""
        notice_fork()
        slots = self._slots
        try:
            if not slots.acquire(timeout=deadline.left()):
                raise TimeoutError
            try:
                return self._run_on_any_child((job, arguments), deadline)
            finally:
                slots.release()
        except (TimeoutError, subprocess.TimeoutExpired):
            # Wall time says how loaded the machine is, and nothing about the input.
            raise busy("The machine is too busy to finish this guard in time.") from None

    def _run_on_any_child(self, request: object, deadline: Deadline) -> list[Any]:
        for child in self._candidates():
            items: list[Any] = []
            try:
                kind, value = self._exchange(child, request, items, deadline)
            except ConnectionError:
                if child.process.returncode in _ENDED_BY_INPUT:
                    raise Overrun(items) from None
                # Something else killed it. Jobs change nothing, so another child can start over.
                continue
            if kind == wire.ERROR:
                raise TidegateError(*value)
            return items
        # No child exits with 0 in a job: that is a lost status, in a caller that ignores SIGCHLD.
        if (status := child.process.returncode) == 0:
            raise Overrun(items)
        raise TidegateError("INTERNAL", f"A guard's child process ended with status {status}.")

    def _exchange(
        self, child: _Child, request: object, items: list[Any], deadline: Deadline
    ) -> Any:
        """Sends a job to a child, and returns its last message.

        After any interruption the child is ended, never reused.
        """
        try:
            try:
                wire.send(child.connection, request, deadline)
                while (message := wire.receive(child.connection, deadline))[0] == wire.ITEM:
                    items.append(message[1])
            except ConnectionError:
                child.process.wait(deadline.left())
                raise
        except BaseException:
            self._end(child)
            raise
        self._idle.append(child)
        return message

    def _candidates(self) -> Iterator[_Child]:
        """Yields the idle children, which may have died meanwhile, and then two new ones."""
        yield from self._take_idle()
        for _ in range(2):
            try:
                child = _Child(self._module, self._memory_bytes)
            except OSError as problem:
                raise busy(f"A child process could not start: {problem.strerror}.") from problem
            self._children.add(child)
            yield child

    def _take_idle(self) -> Iterator[_Child]:
        while True:
            try:
                child = self._idle.pop()
            except IndexError:
                return
            yield child

    def _end(self, child: _Child) -> None:
        child.end()
        self._children.discard(child)

    def _end_idle(self) -> None:
        notice_fork()
        for child in self._take_idle():
            self._end(child)

    def _after_fork(self) -> None:
        while self._children:
            self._children.pop().disown()
        self._idle: list[_Child] = []
        self._slots = threading.Semaphore(MAX_CHILDREN_PER_KIND)
