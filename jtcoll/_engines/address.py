"""Finds the address at which the other hosts can reach this one.

Gloo's own choice is what the host's name resolves to, and on many machines that is loopback.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct

import torch.distributed as dist

from jtcoll._membership import Membership
from jtcoll.errors import JtcollError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def choose(membership: Membership) -> str | None:
    """Collective. None leaves the choice to GLOO_SOCKET_IFNAME."""

    def exchange(address: str) -> list[str]:
        return [raw.decode() for raw in membership.exchange(address.encode(), "connect gloo")]

    if len(membership.hosts) == 1:
        exchange("")  # Gloo cannot name a rank that does not come, and this can.
        return LOOPBACK
    server = _server(membership.store)
    own = _own_address() if server is None else _route_to(server)
    # The store's own host may know it as loopback, and then takes the route to another host.
    public = [address for address in exchange(own) if _is_public(address)]
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if not _is_public(own) and public:
        own = _route_to(public[0])
    if not own:
        raise JtcollError(
            f"Rank {membership.rank} cannot tell which network interface leads to the other hosts. "
            "Name it in GLOO_SOCKET_IFNAME."
        )
    return own


def _server(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route_to(host: str) -> str:
    """The source address of packets to `host`, or "". Connecting a datagram socket sends none."""
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(found, key=lambda each: each[0]):  # IPv4 first.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return ""


def _own_address() -> str:
    """With no server to go by: the only interface's address, or that of the host's name, or ""."""
    addresses = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                addresses.append(socket.inet_ntoa(reply[20:24]))
    public = [address for address in addresses if _is_public(address)]
    if len(public) == 1:
        return public[0]
    named = _route_to(socket.gethostname())
    return named if _is_public(named) else ""


def _is_public(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback
