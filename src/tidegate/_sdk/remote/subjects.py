"""The UUIDs that a server counts a gate's subjects under. A stored format."""

import hashlib
from functools import lru_cache
from uuid import UUID

from tidegate._core.subjects import is_uuid

# Addresses alone start like this. A key or tenant that does too is mapped like any other text.
_ADDRESS_PREFIX = "add4e550-0000-8"


@lru_cache(maxsize=16_384)
def subject_uuid(space: str, subject: str) -> str:
    """A UUID stays itself in every namespace, since it may be a key or tenant of the project."""
    if is_uuid(subject) and not subject.startswith(_ADDRESS_PREFIX):
        return subject
    return str(UUID(bytes=_digest(space, subject)[:16], version=5))


@lru_cache(maxsize=16_384)
def address_uuid(space: str, address: str) -> str:
    digits = _digest(space, address).hex()
    return f"{_ADDRESS_PREFIX}{digits[:3]}-8{digits[3:6]}-{digits[6:18]}"


def _digest(space: str, subject: str) -> bytes:
    return hashlib.sha256(f"{space}/{subject}".encode(errors="surrogatepass")).digest()
