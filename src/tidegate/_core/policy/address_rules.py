"""Reads which requests a policy's address limits leave alone."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tidegate._core.addresses import Network, parse_networks
from tidegate._core.policy.fields import Problems, read_choice

MAX_EXEMPT_NETWORKS = 1_000
ADDRESS_RULE_FIELDS = ("ip_exempt", "ip_counts")

_NETWORK_RULE = 'must be an address or a CIDR range, such as "203.0.113.0/24"'


class AddressRules(msgspec.Struct, frozen=True):
    exempt: tuple[Network, ...] = ()
    """No address limit applies to these."""
    counts_callers: bool = True
    """Whether the default address limit counts requests that have a valid caller."""

    def document(self) -> dict[str, Any]:
        exempt = {"ip_exempt": list(map(str, self.exempt))} if self.exempt else {}
        return exempt | ({} if self.counts_callers else {"ip_counts": "anonymous"})


def read_address_rules(default: Mapping[str, object], problems: Problems) -> AddressRules:
    """Reads the fields of the policy's `default` table."""
    counts = default.get("ip_counts", "all")
    return AddressRules(
        _read_networks(default.get("ip_exempt", []), "default.ip_exempt", problems),
        read_choice(counts, ("all", "anonymous"), "default.ip_counts", problems) == "all",
    )


def _read_networks(value: object, place: str, problems: Problems) -> tuple[Network, ...]:
    texts = value.split(",") if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or len(texts) > MAX_EXEMPT_NETWORKS:
        problems.add(
            place, f"must be a list of at most {MAX_EXEMPT_NETWORKS:,} addresses or ranges"
        )
        return ()
    networks: list[Network] = []
    for index, text in enumerate(texts):
        try:
            # `unix` names a proxy's socket, which is never a client.
            if not isinstance(text, str) or text.strip().lower() == "unix":
                raise ValueError
            networks += parse_networks([text])
        except ValueError:
            problems.add(f"{place}.{index}", _NETWORK_RULE)
    return tuple(dict.fromkeys(networks))
