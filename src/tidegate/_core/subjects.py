"""Spells who is counted, and in which namespace. These spellings are a stored format."""

import hashlib
import re
from urllib.parse import quote

UUID_PATTERN = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
MAX_SPELLED_LENGTH = 48

is_uuid = re.compile(UUID_PATTERN).fullmatch
_PLAIN_MARKS_TO_ZERO = bytes.maketrans(b"._~@-", b"00000")


def canonical(subject: str) -> str:
    """Returns a subject's one spelling: a UUID in lower case, and a long string as its digest."""
    if len(subject) > MAX_SPELLED_LENGTH:
        # Longer than any subject that is kept as it is, so the two can't collide.
        return hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()
    if type(subject) is not str:  # A subclass, such as an enum, may print as something else.
        subject = str.__str__(subject)
    lower = subject.lower()
    return subject if lower == subject or not is_uuid(subject) else lower


def escape(subject: str) -> str:
    """Makes a subject fit in a name: short, and free of the `:`, `{` and `}` that shape it."""
    # What `quote` would leave alone, found three times faster than by a regular expression.
    if (
        len(subject) <= MAX_SPELLED_LENGTH
        and subject.isascii()
        and subject.encode().translate(_PLAIN_MARKS_TO_ZERO).isalnum()
    ):
        return subject
    escaped = quote(subject, safe="@", errors="surrogatepass")
    if len(escaped) <= MAX_SPELLED_LENGTH:
        return escaped
    return "#" + hashlib.sha256(escaped.encode()).hexdigest()[:40]


def library_namespace(namespace: str) -> str:
    return escape(namespace)


def project_namespace(workspace_id: str, project_id: str, env: str) -> str:
    return f"{workspace_id}:{project_id}:{env}"


def workspace_of(namespace: str) -> str:
    """Returns the workspace's id in a namespace that starts with a `project_namespace`."""
    return namespace.partition(":")[0]


def address_namespace(namespace: str) -> str:
    """Returns where client addresses are counted, so that no key can share a name with one."""
    return f"{namespace}:ip"
