"""Which web pages may call the server. A browser names the calling page's *origin*: its scheme, host and port."""

import ipaddress
import re
from collections.abc import Iterable

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.*+-]*)(?::(?P<port>[0-9]{1,5}|\*))?/?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# Pages with these schemes come from a network. Any other scheme belongs to a program that the user installed.
_WEB_SCHEMES = ("http", "https", "ws", "wss", "ftp", "ipfs", "ipns")
_PRIVATE_SUFFIXES = (".local", ".internal", ".home.arpa", ".lan", ".home")  # nobody can register these domains


def normal_origin(text: str) -> str:
    """Rewrites an origin that the user gave as a browser would send it. Raises ValueError if it is no origin."""
    if (origin := text.lower()) in ("*", "null"):
        return origin
    if not (parts := _ORIGIN.fullmatch(origin)) or not (parts["host"] or parts["scheme"] not in _WEB_SCHEMES):
        raise ValueError(
            f"must name origins such as https://chat.example.com or http://10.0.0.5:3000, with no path, not {text!r}."
        )
    port = "" if parts["port"] in (None, _DEFAULT_PORTS.get(parts["scheme"])) else f":{parts['port']}"
    return f"{parts['scheme']}://{parts['host']}{port}"


def is_allowed(origin: str, host_header: str, named: Iterable[str]) -> bool:
    """Whether a page from this origin may call the server. `named` has the origins that the user has allowed.

    The origin `null` is refused unless it is named. A local file sends it, but so can any site's sandboxed frame.
    """
    origin = origin.lower()
    if any(pattern == "*" or _matches(origin, pattern) for pattern in named):
        return True
    if not (parts := _ORIGIN.fullmatch(origin)):
        return False
    if parts["scheme"] not in _WEB_SCHEMES or parts["host"] == "0.0.0.0" or is_loopback(parts["host"]):
        return True
    is_our_own_page = origin == f"{parts['scheme']}://{host_header.lower()}"
    return is_our_own_page and not _is_public_name(parts["host"])


def _matches(origin: str, pattern: str) -> bool:
    """Whether the origin matches the pattern, in which `*` stands for a port or for the leading labels of a host."""
    expression = re.escape(pattern).replace(r":\*", "(:[0-9]+)?").replace(r"\*", "[^/:]+")
    return bool(re.fullmatch(expression, origin))


def is_loopback(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _is_public_name(host: str) -> bool:
    """Whether the host is a domain name that anyone could register.

    The owner of such a name can point it at this machine once their page has loaded, which is called DNS rebinding.
    """
    return not _address(host) and "." in host and not host.endswith(_PRIVATE_SUFFIXES)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
