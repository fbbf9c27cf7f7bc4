"""Tells, in a fixed amount of memory, that a key certainly does not exist."""

import struct

FILTER_BYTES = 2**22

_places = struct.Struct("<4I").unpack_from


class DigestFilter:
    """A Bloom filter. With a million digests in it, 1 in 5,000 others seems to be."""

    def __init__(self) -> None:
        self._bits = bytearray(FILTER_BYTES)

    def add(self, digest: bytes) -> None:
        for place in _places(digest):
            self._bits[(place >> 3) % FILTER_BYTES] |= 1 << (place & 7)

    def __contains__(self, digest: bytes) -> bool:
        bits = self._bits
        return all(
            bits[(place >> 3) % FILTER_BYTES] >> (place & 7) & 1 for place in _places(digest)
        )
