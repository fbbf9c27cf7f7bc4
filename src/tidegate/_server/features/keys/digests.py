"""Writes and reads the stored form of a key's digest.

An unrestricted key of Tidegate's own is stored under its plain digest, as in release 0.1. Any other
has a suffix, so a node of that release, which would ignore its permissions, can't find it. An
imported key's suffix is its project's id, since two projects may import the same hash.
"""

from tidegate._core.api_keys import OWN_DIGEST_BYTES, Digests, is_imported

_RESTRICTED_MARK = b"r"
_PROJECT_ID_BYTES = 16


def stored_digest(digest: bytes, project_id: str, *, restricted: bool) -> bytes:
    if is_imported(digest):
        return digest + bytes.fromhex(project_id.replace("-", ""))
    return digest + _RESTRICTED_MARK if restricted else digest


def plain_digest(stored: bytes) -> bytes:
    """Undoes `stored_digest`."""
    if len(stored) > OWN_DIGEST_BYTES + len(_RESTRICTED_MARK):
        return stored[:-_PROJECT_ID_BYTES]
    return stored[:OWN_DIGEST_BYTES]


def own_forms(key_hash: bytes) -> tuple[bytes, ...]:
    """Returns what a key of Tidegate's own with this hash would be stored under."""
    return (key_hash, key_hash + _RESTRICTED_MARK) if len(key_hash) == OWN_DIGEST_BYTES else ()


def imported_hash(stored: bytes) -> bytes | None:
    """Returns the hash that a key was imported by, if this is the digest made from it."""
    digest = plain_digest(stored)
    return digest[:-1] if is_imported(digest) else None


def stored_forms(digests: Digests, project_id: str) -> set[bytes]:
    """Returns everything that a key with one of these digests may be stored under."""
    return {
        stored_digest(digest, project_id, restricted=restricted)
        for digest in digests
        for restricted in (False, True)
    }
