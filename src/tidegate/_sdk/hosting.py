"""Asks the application server about the process that a gate runs in."""

import os
import re
import sys

_WORKER_FLAG = re.compile(r"(?:^| )(?:-w|--workers|--processes)[= ]?([0-9]+)")


def worker_count() -> int | None:
    """Returns the number of worker processes that the server was told to run, if it can be seen."""
    if (count := getattr(sys.modules.get("uwsgi"), "numproc", None)) is not None:
        return int(count)
    command = " ".join([*sys.argv[1:], os.environ.get("GUNICORN_CMD_ARGS", "")])
    count = [*_WORKER_FLAG.findall(command), os.environ.get("WEB_CONCURRENCY", "")][0]
    return int(count) if count.isdecimal() else None


def pauses_threads() -> bool:
    """Says whether this is uWSGI without --enable-threads, where they run only during requests."""
    return not getattr(sys.modules.get("uwsgi"), "has_threads", True)


def must_leave_no_threads() -> bool:
    """Says whether this is the uWSGI process that workers are forked from.

    It forks without holding the interpreter's lock. If a thread holds it then, the worker hangs.
    """
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and not (uwsgi.worker_id() or uwsgi.mule_id())
