"""Starting programs, and waiting for what they do."""

import asyncio
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

_LOWEST_PORT, _PORTS_PER_WORKER = 12_000, 2_000
# Ports go out in turn, since one that was given out may not be bound yet.
_turns = itertools.count(random.SystemRandom().randrange(_PORTS_PER_WORKER))


def program(name, *folders):
    """The path of a program that the tests need. Its absence is a failure, never a skip."""
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    found = shutil.which(name, path=path)
    assert found, f"{name} is not installed; scripts/check installs it"
    return found


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10
    while True:
        port = _LOWEST_PORT + worker * _PORTS_PER_WORKER + next(_turns) % _PORTS_PER_WORKER
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, seconds=30):
    """Poll for something that another process or thread does, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.01)
    return result


async def eventually(condition, seconds=30):
    """`wait_until` for an event loop. The condition may be async."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


class Service:
    """A program that listens on `port`, in a process group of its own."""

    def __init__(self, command, port, log, **popen):
        self.command, self.port, self.log, self.popen = command, port, Path(log), popen
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.popen,
            )
        try:
            wait_until(self._is_up, seconds=90)
        except BaseException:
            self.kill()
            raise
        return self

    def is_ready(self):
        return is_listening(self.port)

    def output(self):
        return self.log.read_text(errors="replace")

    def freeze(self):
        self.send(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.send(signal.SIGCONT)

    def stop(self, how=signal.SIGTERM):
        """Ask it to end, and return its exit status."""
        self.process.send_signal(how)
        return self.process.wait(timeout=60)

    def kill(self):
        if self.process and self.process.poll() is None:
            self.send(signal.SIGKILL)
            self.process.wait()

    def send(self, number):
        os.killpg(self.process.pid, number)

    def _is_up(self):
        assert self.process.poll() is None, f"{self.command[0]} ended:\n{self.output()}"
        return self.is_ready()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()
