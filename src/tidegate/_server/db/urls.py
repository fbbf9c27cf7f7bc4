"""Database URLs, as users write them."""

from pathlib import Path
from urllib.parse import urlsplit

_SQLITE = "sqlite:///"


def check_database_url(url: str) -> str:
    """Raises ValueError, without repeating a URL that may hold a password."""
    if url.startswith(_SQLITE):
        if url.removeprefix(_SQLITE) in ("", ":memory:"):
            raise ValueError("must name a file, as in sqlite:///path/to/tidegate.db")
        return url
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError("has a bad host or port; percent-encode the password") from None
    if parts.scheme not in ("postgresql", "postgres"):
        raise ValueError("must start with postgresql://, postgres:// or sqlite:///")
    return url


def sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None
