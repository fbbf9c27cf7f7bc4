"""Makes and hashes keys. Each has a prefix, 32 random characters and a checksum."""

import hashlib
import secrets
import string
import zlib

SECRET_KEY_PREFIX = "krsk_"

_ALPHABET = string.digits + string.ascii_letters
_RANDOM_LENGTH = 32
_CHECKSUM_LENGTH = 8


def new_key(prefix: str) -> str:
    stem = prefix + "".join(secrets.choice(_ALPHABET) for _ in range(_RANDOM_LENGTH))
    return stem + _checksum(stem)


def key_digest(key: str, prefix: str) -> bytes | None:
    """Returns the digest that a key is stored under, or None if the key is mistyped.

    A fast hash is enough: the key is 190 random bits, not a password.
    """
    if (
        len(key) == len(prefix) + _RANDOM_LENGTH + _CHECKSUM_LENGTH
        and key.startswith(prefix)
        and key.isascii()
        and key[-_CHECKSUM_LENGTH:] == _checksum(key[:-_CHECKSUM_LENGTH])
    ):
        return hashlib.sha256(key.encode()).digest()
    return None


def key_hint(key: str) -> str:
    """Returns enough of a key to tell it from others in a list."""
    return f"{key[: key.rindex('_') + 1]}…{key[-4:]}"


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _checksum(stem: str) -> str:
    return f"{zlib.crc32(stem.encode()):08x}"
