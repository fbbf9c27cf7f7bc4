"""Raises the process's limit on open files, and keeps some of them from incoming connections."""

import logging
import resource
from contextlib import suppress

MAX_RESERVED_FILES = 4_096
_WANTED_FILES = (1_048_576, 65_536, 10_240)  # macOS refuses more than the last.
_FEW_FILES = 4_096

logger = logging.getLogger("tidegate")


def raise_file_limit() -> None:
    """Raises the soft limit as far as the system allows, and warns if that is not far."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    if _file_limit() < _FEW_FILES:
        logger.warning(
            "This process may open only %d files, so it keeps at most %d connections. Raise its "
            "hard limit, as with `ulimit -n` or systemd's LimitNOFILE.",
            _file_limit(),
            max_connections(),
        )


def max_connections() -> int:
    """Returns how many connections a worker accepts.

    A quarter of its files, up to MAX_RESERVED_FILES, stay free for the database, the counters and
    outgoing calls.
    """
    files = _file_limit()
    return files - min(files // 4, MAX_RESERVED_FILES)


def _file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _WANTED_FILES[0] if soft == resource.RLIM_INFINITY else soft
