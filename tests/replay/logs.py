"""Writes access logs, and replays them."""

import json
from datetime import UTC, datetime

from tests.support.cli import run

START = datetime(2026, 10, 5, 9, tzinfo=UTC).timestamp()


def combined(seconds, line="GET /", *, user="-", ip="192.0.2.1", status=200, extra=""):
    time = datetime.fromtimestamp(START + seconds, UTC).strftime("%d/%b/%Y:%H:%M:%S %z")
    return f'{ip} - {user} [{time}] "{line} HTTP/1.1" {status} 5 "-" "curl/8"{extra}\n'


def record(seconds, line="GET /", **fields):
    method, path = line.split()
    usual = {"time": START + seconds, "method": method, "path": path, "ip": "192.0.2.1"}
    return json.dumps(usual | {"status": 200} | fields) + "\n"


class Replayer:
    def __init__(self, folder):
        self.folder = folder

    def file(self, name, content):
        if isinstance(content, dict):
            content = json.dumps(content)
        data = content if isinstance(content, bytes) else "".join(content).encode()
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def __call__(self, policy, *logs, options="", as_json=True):
        files = " ".join(str(self.file(f"{n}.log", log)) for n, log in enumerate(logs))
        command = f"policy replay {self.file('policy.json', policy)} {files} {options}"
        return run(command + " --json" * as_json)


def refused(report):
    """Each refused caller's count, by its key, tenant or address."""
    rows = report["callers"]
    return {row["key"] or row["tenant"] or row["address"]: row["refused"] for row in rows}
