"""Middleware with `api_keys=True`: its time to start, and its memory, on a project's feed."""

import json
import subprocess
import sys
from contextlib import contextmanager

from benchmarks.control_plane import issue_keys
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_tidegate

KEYS = 100_000
TIDEGATE = "Tidegate"
SECONDS, MEMORY = "seconds to the first 200", "MB added"

# A process of its own, so that its memory holds nothing else.
APPLICATION = """
import json, sys, time
from pathlib import Path
import tidegate._sdk.remote.enforcement
from tidegate import Gate
from tidegate.wsgi import RateLimitMiddleware

def resident_mb():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024

def api(environ, start_response):
    start_response("200 OK", [])
    return []

url, secret_key, project_id, key = json.load(sys.stdin)
before, start, statuses = resident_mb(), time.perf_counter(), []
gate = Gate(url, secret_key=secret_key, project_id=project_id, on_failure="closed", timeout=5)
app = RateLimitMiddleware(api, gate=gate, api_keys=True)
while "200 OK" not in statuses and time.perf_counter() - start < 60:
    app({"REQUEST_METHOD": "GET", "HTTP_X_API_KEY": key}, lambda status, _: statuses.append(status))
    time.sleep(0.005)
json.dump([statuses[-1], time.perf_counter() - start, resident_mb() - before], sys.stdout)
"""


@contextmanager
def starting(keys):
    with scratch_folder() as folder:
        url = f"sqlite:///{folder}/tidegate.db"
        with scratch_tidegate(database_url=url) as (server, workspace):
            last_key = issue_keys(url, workspace, keys)[-1]
            given = [server.url, workspace["secret_key"], workspace["project_id"], last_key]

            def measure(_):
                command = [sys.executable, "-c", APPLICATION]
                output = subprocess.check_output(command, input=json.dumps(given), text=True)
                status, seconds, memory = json.loads(output)
                if status != "200 OK":
                    raise InvalidRun(f"the last key was answered {status}")
                return {SECONDS: seconds, MEMORY: memory}

            yield measure


ROWS = [
    Row(
        "start",
        f"a new process loads {KEYS:,} keys from one server on SQLite",
        lambda: {TIDEGATE: starting(KEYS)},
        [Target(TIDEGATE, figure=SECONDS), Target(TIDEGATE, figure=MEMORY)],
    )
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate", "urllib3", "msgspec"))
