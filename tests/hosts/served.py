"""The application that test_process_models.py runs in each server, and as a Celery worker."""

import os

if os.environ.get("PATCH_AT_IMPORT"):
    from gevent import monkey

    monkey.patch_all()

import flask

from tidegate import Gate
from tidegate.flask import Tidegate
from tidegate.guards import check_pattern, match_values

gates = {name: Gate(os.environ[f"{name.upper()}_URL"], timeout=20) for name in ("server", "redis")}
alone = Gate()


def spend(key):
    """Uses each gate and a guard, and says what came of it."""
    verdicts = {name: gate.check("10/day", key=key) for name, gate in gates.items()}
    assert alone.check("1000/day", key=key)
    assert all(verdict.metered for verdict in verdicts.values())
    assert check_pattern(key)["ok"] and match_values([(key, key), (key, "")])["passed"] == [0]
    return {name: verdict.allowed for name, verdict in verdicts.items()}


# This leaves sockets, threads and child processes for a forked worker to inherit.
spend("import")

app = flask.Flask(__name__)
Tidegate(app, gate=gates["server"], api_keys=True)
app.get("/spend/<key>")(spend)
app.get("/me", endpoint="me")(dict)


def with_pid(environ, start_response):
    def start(status, headers):
        return start_response(status, [*headers, ("X-Pid", str(os.getpid()))])

    return app(environ, start)


if broker := os.environ.get("BROKER_URL"):
    import celery

    tasks = celery.Celery(broker=broker, backend=broker)
    tasks.task(name="spend")(spend)
