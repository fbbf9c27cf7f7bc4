"""Reads database URLs as users write them."""

import re
from pathlib import Path

from tidegate._core.errors import extra_missing

_SQLITE = "sqlite:///"
_DRIVER = re.compile(r"\A(\w+)\+\w+(?=://)")
_is_for_postgres = re.compile(r"postgres(ql)?://|\w+\s*=").match


def check_database_url(url: str) -> str:
    """Returns the URL, less the name of any driver, as in `postgresql+psycopg://`.

    Raises ValueError, without repeating a URL that may hold a password.
    """
    url = _DRIVER.sub(r"\1", url.strip())
    if url.startswith(_SQLITE):
        if url.removeprefix(_SQLITE) in ("", ":memory:"):
            raise ValueError("must name a file, as in sqlite:///path/to/tidegate.db")
        return url
    if not _is_for_postgres(url):
        raise ValueError("must start with postgresql://, postgres:// or sqlite:///")
    try:
        from tidegate._server.db.postgres import read_url
    except ModuleNotFoundError as missing:
        raise extra_missing("A PostgreSQL URL", "postgres") from missing
    read_url(url)
    return url


def sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None
