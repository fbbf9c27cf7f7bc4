"""HTTP load from wrk, on loopback. Requests are built beforehand, since wrk shares the cores."""

import math
import subprocess
from pathlib import Path

from benchmarks.harness.rounds import P50, P99, RATE, InvalidRun
from tests.support.processes import program

CONNECTIONS = 64
WARM_SECONDS = 2

_SCRIPT = Path(__file__).with_suffix(".lua")
_REPORT = Path(__file__).with_name("wrk_report.lua")


def http_request(method, path, headers, body=""):
    fields = {"Host": "127.0.0.1", **headers, "Content-Length": len(body.encode())}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n{body}".encode()


class Load:
    """Sends `requests` in a cycle, each run going on from where the last one stopped.

    Every reply must have `status`, and `text` in its body. Any other, or a socket error, makes
    the run invalid. wrk corrects its latencies for the requests that a stall kept it from sending.
    """

    def __init__(
        self, port, requests, folder, *, text, status=200, connections=CONNECTIONS, script=_SCRIPT
    ):
        self.port, self.text, self.status, self.connections = port, text, status, connections
        self.answered = 0
        self._file = folder / f"requests-{port}"
        self._file.write_bytes(b"\0".join(requests))
        self._script = folder / f"script-{port}.lua"
        self._script.write_text(script.read_text() + _REPORT.read_text())

    def warm(self, requests=0):
        """Run long enough for a JIT to settle, and on until this many requests are answered."""
        self.measure(WARM_SECONDS)
        while self.answered < requests:
            self.measure(1)

    def measure(self, seconds, pause_ms=0):
        """With `pause_ms`, each connection waits for about that long before each request."""
        command = [program("wrk"), "-t", 1, "-c", self.connections, "-s", self._script]
        command += ["-d", math.ceil(seconds)]  # wrk takes only whole seconds.
        command += ["--timeout", 10, f"http://127.0.0.1:{self.port}", "--"]
        command += [self._file, self.answered, self.status, self.text, pause_ms]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if run.returncode or run.stderr:
            raise InvalidRun(f"wrk failed: {run.stderr}{run.stdout}")
        numbers, _, example = run.stdout.partition("\nRESULT ")[2].partition("\n")
        replies, duration_us, p50_us, p99_us, socket_errors, wrong = map(int, numbers.split())
        if wrong:
            raise InvalidRun(f"{wrong} of {replies} replies were wrong, such as: {example}")
        if socket_errors or not replies:
            raise InvalidRun(f"{socket_errors} socket errors and {replies} replies")
        self.answered += replies
        return {RATE: replies / duration_us * 1e6, P50: p50_us / 1000, P99: p99_us / 1000}
