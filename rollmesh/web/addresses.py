"""Server addresses, as people type them."""

import ipaddress
import re
import socket
from contextlib import suppress

import httpx

_DEFAULT_PORTS = {"http": 80, "https": 443}
_THIS_HOST = "127.0.0.1"


def parse_url(text: str) -> httpx.URL:
    text = text.strip()
    with suppress(httpx.InvalidURL):
        url = httpx.URL((text if "://" in text else f"http://{text}").rstrip("/"))
        sound = re.fullmatch(r"[\w.:-]+", url.host) and (url.port is None or 0 < url.port < 2**16)
        if sound and url.scheme in _DEFAULT_PORTS and not (url.query or url.fragment):
            return url
    raise ValueError(f"{text!r} is not an address such as http://10.0.0.4:5000")


def host_of(url: httpx.URL) -> str:
    """One spelling for each host, without asking DNS, whose answers change."""
    host = url.host.lower().rstrip(".")
    with suppress(OSError, ValueError):
        if ":" in host:
            address = ipaddress.IPv6Address(host)
            host = str(address.ipv4_mapped or f"[{address}]")
        else:
            host = socket.inet_ntoa(socket.inet_aton(host))
    return _THIS_HOST if host in ("localhost", "0.0.0.0", "[::1]", "[::]") else host


def name_of(url: httpx.URL) -> str:
    """The server's identity. It holds no password, so messages use it too."""
    return f"{host_of(url)}:{url.port or _DEFAULT_PORTS[url.scheme]}{url.path.rstrip('/')}"


def is_loopback(url: httpx.URL) -> bool:
    return re.fullmatch(r"127(\.\d+){3}", host_of(url)) is not None
