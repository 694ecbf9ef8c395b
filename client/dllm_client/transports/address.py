"""Tells addresses on this machine from others."""

from ipaddress import ip_address
from urllib.parse import urlsplit


def is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def is_local(address: str) -> bool:
    """Whether HOST:PORT is this machine, which a proxy would take for its own."""
    return is_loopback(urlsplit(f"//{address}").hostname)
