"""Runs a contender in a process of its own, so that each release can have its own `tidegate`.

A child imports the contender's module. If it is to run under release 0.1, that module and all
that it imports may use only Tidegate's public API.
"""

import gc
import subprocess
import sys
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from benchmarks.harness.rounds import InvalidRun

_ROOT = Path(__file__).parents[2]
_SECONDS_TO_END = 30


@contextmanager
def in_child(contender, *arguments, env=None):
    """Act as `contender(*arguments)`, which a child runs. Both must be picklable."""
    ours, theirs = Pipe()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            cwd=_ROOT,
            env=env,
            start_new_session=True,
        )

    def ask(question):
        try:
            ours.send(question)
            answer = ours.recv()
        except (EOFError, ConnectionError):
            raise InvalidRun(f"the process of {contender.__name__} ended early") from None
        if isinstance(answer, InvalidRun):
            raise answer
        return answer

    try:
        ask((contender, arguments))
        yield ask
    finally:
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_END)
        child.kill()
        child.wait()


def _serve(parent):
    """Start the contender, then measure it whenever the parent asks, until the parent hangs up."""
    contender, arguments = parent.recv()
    try:
        with contender(*arguments) as measure, suppress(EOFError, BrokenPipeError):
            parent.send(None)
            while True:
                seconds = parent.recv()
                gc.collect()
                parent.send(measure(seconds))
    except InvalidRun as problem:
        parent.send(problem)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
