"""A real node in a process of its own, on a clock that a test can put forward."""

import mmap
import struct
import sys
import time
from functools import partial
from pathlib import Path

from tests.support.tidegate_server import Tidegate
from tidegate._counters.clock import Timekeeper, now_ms
from tidegate._server import running
from tidegate._server.app import create_app

_SHIFT = struct.Struct("q")


class ShiftedClock:
    """Real time plus a shift, which every process that opens the file shares."""

    def __init__(self, path):
        self.path = Path(path)
        if not self.path.exists():
            self.path.write_bytes(_SHIFT.pack(0))
        with self.path.open("r+b") as file:
            self._shift = mmap.mmap(file.fileno(), _SHIFT.size)
        self.time = Timekeeper(self, time.monotonic, self)

    def __call__(self):
        return now_ms() + _SHIFT.unpack(self._shift)[0]

    def jump_to(self, ms):
        self._shift[:] = _SHIFT.pack(ms - now_ms())


class ShiftedNode(Tidegate):
    def __init__(self, folder, clock, **settings):
        super().__init__(folder, **settings)
        self.command = [sys.executable, "-m", __name__, self.port, clock.path]
        self.popen["cwd"] = Path(__file__).parents[2]


if __name__ == "__main__":
    port, clock_path = sys.argv[1:]
    running.create_app = partial(create_app, time=ShiftedClock(clock_path).time)
    with running.bind("127.0.0.1", int(port)) as listener:
        running.run_one(running.worker_app(), listener)
