"""Finds each request's client behind the proxies that the vendor trusts."""

import logging
from functools import lru_cache

from tidegate._core.addresses import Network, address_subject, client_address

_LONGEST_CACHED_HEADER = 200

logger = logging.getLogger("tidegate")


class Clients:
    def __init__(self, trusted_proxies: tuple[Network, ...]) -> None:
        self._trusted = trusted_proxies
        self._recent = lru_cache(16_384)(self._find)
        self._warned = False

    def find(self, peer: str | None, forwarded_for: str) -> tuple[str | None, str]:
        """The client's address, and the subject that it is counted under."""
        if forwarded_for and not self._trusted:
            forwarded_for = ""
            if not self._warned:
                self._warned = True
                logger.warning(
                    "Ignoring X-Forwarded-For, since no trusted_proxies are set. Behind a proxy, "
                    "all clients share its address limit until you name it there."
                )
        if len(forwarded_for) > _LONGEST_CACHED_HEADER:
            return self._find(peer, forwarded_for)
        return self._recent(peer, forwarded_for)

    def _find(self, peer: str | None, forwarded_for: str) -> tuple[str | None, str]:
        address = client_address(peer, forwarded_for, self._trusted)
        return None if address is None else str(address), address_subject(address)
