"""Reads the hash of another system's key, as that system or its database writes it."""

import base64
import re

from tidegate._core.bounds import Range

KEYS_PER_IMPORT = Range(0, 1_000)

_HASH = re.compile(
    r"""(?ix)
    (?: \{? sha [-_]? (256|512) (?: \} | \$\$? | [:=_-] ) | \\x | 0x(?=[0-9a-f]{64}) )?
    (?: ([0-9a-f]{128} | [0-9a-f]{64}) | ([\w+/-]{86}) (?:==)? | ([\w+/-]{43}) =? )
    """,
    re.ASCII,
)
_IS_SALTED = re.compile(r"(?i)\$?(pbkdf2|argon2|bcrypt|scrypt|2[abxy]\$|sha\d+\$[^$]+\$)").match
_RULE = "must be the SHA-256 or SHA-512 of the whole key, in hex or base64"


def read_key_hash(text: str) -> bytes:
    """Returns the hash's 32 or 64 bytes. Raises ValueError, which never repeats the text."""
    parts = _HASH.fullmatch(text := text.strip())
    if parts is None:
        salted = "; this one is salted, so import the plain key or issue a new one"
        raise ValueError(_RULE + salted * bool(_IS_SALTED(text)))
    bits, in_hex, *in_base64 = parts.groups("")
    found = bytes.fromhex(in_hex) or base64.urlsafe_b64decode("".join(in_base64) + "==")
    if bits and int(bits) != len(found) * 8:
        raise ValueError(f"{_RULE}; its prefix says SHA-{bits}, but it has {len(found) * 8} bits")
    return found
