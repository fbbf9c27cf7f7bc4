"""Notices when a process is one of several workers, each of which would count alone."""

import logging
import os
import re
import sys

_WORKER_FLAG = re.compile(r"(?:^| )(?:-w|--workers|--processes)[= ]?([0-9]+)")

logger = logging.getLogger("tidegate")


def warn_if_one_of_several(created_in_pid: int) -> None:
    command = " ".join([*sys.argv[1:], os.environ.get("GUNICORN_CMD_ARGS", "")])
    count = [*_WORKER_FLAG.findall(command), os.environ.get("WEB_CONCURRENCY", "")][0]
    if int(count) > 1 if count.isdecimal() else os.getpid() != created_in_pid:
        logger.warning(
            "This memory:// gate runs in one of several worker processes. Each counts alone, so "
            "together they admit more than the limit. Give the gate a Redis URL."
        )
