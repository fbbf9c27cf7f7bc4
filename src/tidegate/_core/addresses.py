"""Works out which client a request came from, and which clients share a counter."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

UNKNOWN_CLIENT = "unknown"
_LONGEST_ADDRESS = 80
# Stands for a peer on a Unix socket, which has no address. No TCP peer has this one.
_UNIX_SOCKET = IPv4Network("0.0.0.0/32")


def parse_networks(entries: Iterable[str]) -> tuple[Network, ...]:
    """Reads addresses, CIDR ranges and `unix`. Raises a ValueError that names a bad one."""
    return tuple(_parse_network(entry.strip()) for entry in entries if entry.strip())


def client_address(
    peer: str | None, forwarded_for: str, trusted_proxies: tuple[Network, ...]
) -> Address | None:
    """Returns the nearest hop that is not a trusted proxy. Any earlier one could be forged."""
    client = _parse_address(peer or "")
    if not peer and forwarded_for and _UNIX_SOCKET in trusted_proxies:
        client = _UNIX_SOCKET.network_address
    while client is not None and forwarded_for and any(client in net for net in trusted_proxies):
        forwarded_for, _, hop = forwarded_for.rpartition(",")
        if hop := hop.strip():
            earlier = _parse_address(hop[:_LONGEST_ADDRESS])
            if earlier is None:
                break
            client = earlier
    return client


def address_subject(address: Address | None) -> str:
    """Returns the name that an address is counted under. One IPv6 customer holds a whole /64."""
    if address is None:
        return UNKNOWN_CLIENT
    if isinstance(address, IPv6Address):
        return f"{int(address) >> 64:016x}"
    return str(address)


def _parse_network(text: str) -> Network:
    if text.lower() == "unix":
        return _UNIX_SOCKET
    network = ip_network(text, strict=False)
    # Peers are unmapped before they are compared, so ::ffff:10.0.0.1 must be too.
    if isinstance(network, IPv6Network) and (inside := network.network_address.ipv4_mapped):
        return IPv4Network((inside, network.prefixlen - 96))
    return network


@lru_cache(maxsize=16_384)
def _parse_address(text: str) -> Address | None:
    # Some load balancers add the port: 192.0.2.1:4711, [2001:db8::1]:4711.
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
