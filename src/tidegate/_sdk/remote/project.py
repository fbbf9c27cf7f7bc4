"""Which server, project and env a gate speaks to."""

import os
import re
from urllib.parse import urlsplit

import msgspec

from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.credentials import SECRET_KEY_PREFIX
from tidegate._core.errors import invalid
from tidegate._core.subjects import is_uuid

_is_secret_key = re.compile(f"{SECRET_KEY_PREFIX}[!-~]+").fullmatch
_is_printable = re.compile("[!-~]*").fullmatch
_URL_RULE = "must be like https://limits.example or http://127.0.0.1:8470, with no user or query"


class Project(msgspec.Struct, frozen=True):
    tls: bool
    host: str
    port: int
    root: str
    """The path that the server is behind, if any."""
    secret_key: str
    id: str
    env: str

    def __repr__(self) -> str:
        return f"Project({self.id} at {self.host}:{self.port})"


def is_server_url(url: str) -> bool:
    return url.strip().lower().startswith(("http://", "https://"))


def read_project(url: str, secret_key: object, project_id: object, env: object) -> Project:
    """No error repeats the URL or the key."""
    try:
        parts = urlsplit(url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise invalid("url", _URL_RULE) from None
    if not host or "@" in parts.netloc or parts.query or not _is_printable(host + parts.path):
        raise invalid("url", _URL_RULE)
    key = _given_or_set(secret_key, "TIDEGATE_SECRET_KEY")
    if not _is_secret_key(key):
        raise invalid("secret_key", "must be a krsk_… key, given here or in TIDEGATE_SECRET_KEY")
    project = _given_or_set(project_id, "TIDEGATE_PROJECT_ID").lower()
    if not is_uuid(project):
        raise invalid("project_id", "must be a UUID, given here or in TIDEGATE_PROJECT_ID")
    if not isinstance(env, str) or env not in API_KEY_PREFIXES:
        raise invalid("env", "must be 'live' or 'test'")
    tls = parts.scheme == "https"
    root = parts.path.rstrip("/").removesuffix("/v1")
    return Project(tls, host, port or (443 if tls else 80), root, key, project, env)


def _given_or_set(given: object, variable: str) -> str:
    return str(os.environ.get(variable, "") if given is None else given).strip()
