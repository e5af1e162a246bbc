"""The egress policy: which addresses a request may reach when its URL comes from data, not from a definition."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from hames.errors import ToolError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# The last 32 bits of these IPv6 ranges (mapped, compatible and NAT64) are an IPv4 address.
_CARRY_IPV4 = [ipaddress.IPv6Network(network) for network in ("::ffff:0:0/96", "::/96", "64:ff9b::/96")]


class EgressPolicy:
    def __init__(self, allow: Iterable[str], *, proxy: bool = False) -> None:
        self.uses_proxy = proxy
        self._hosts = []
        self._networks = []
        for entry in allow:
            try:
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                self._hosts.append(entry.lower().rstrip("."))

    def permits(self, host: str, address: str) -> bool:
        """May a URL that names `host` connect to `address`?"""
        parsed = ipaddress.ip_address(address)
        return (
            _is_public(parsed)
            or any(parsed in network for network in self._networks)
            or any(fnmatchcase(host.lower().rstrip("."), pattern) for pattern in self._hosts)
        )

    def check_literal(self, host: str) -> None:
        """Check a host that is an IP address in any notation, because such a host never reaches the resolver."""
        address = _as_address(host)
        if address is not None and not self.permits(host, address):
            raise denied(host)

    async def check_for_proxy(self, host: str) -> None:
        """A proxy resolves the name itself and may pick any of its addresses, so all of them must be permitted."""
        if _as_address(host) or any(fnmatchcase(host.lower().rstrip("."), pattern) for pattern in self._hosts):
            return
        from aiohttp.resolver import ThreadedResolver  # See the note on aiohttp in http.py.

        try:
            found = await ThreadedResolver().resolve(host, family=socket.AF_UNSPEC)
        except OSError:
            message = f"{host} cannot be resolved here, so it may be private. To permit it, add it to [egress] allow"
            raise ToolError(message, code="egress_denied") from None
        if not all(self.permits(host, result["host"]) for result in found):
            raise denied(host)


def denied(host: str) -> ToolError:
    return ToolError(
        f"{host} is a private address, which a URL taken from data may not reach. "
        "To permit it, add it to [egress] allow in hames.toml",
        code="egress_denied",
    )


def _as_address(host: str) -> str | None:
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    with suppress(OSError, ValueError):
        return socket.inet_ntoa(socket.inet_aton(host))  # This accepts forms such as 127.1 and 0x7f000001.
    return None


def _is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            return _is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return _is_public(address.sixtofour)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved
