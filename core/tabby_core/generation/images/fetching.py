"""Fetches an image that a client gave as a web address, if the operator allows that.

A client must not reach the server's own network this way. So every address is checked just before the connection is
made, after its name is resolved and after each redirect.

aiohttp is imported late, because that is slow and most servers never fetch an image.
"""

import ipaddress
import socket
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tabby_core.api import ApiError
from tabby_core.config.settings import Network

if TYPE_CHECKING:
    from aiohttp import ClientSession

_MAX_REDIRECTS = 4
_REDIRECTS = (301, 302, 303, 307, 308)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _RefusedError(Exception):
    """The image was not fetched, for the reason in the message."""


async def fetch(url: str, field: str, network: Network, max_bytes: int) -> bytes:
    """Return the body at this address, or raise an `ApiError` that names the request's field."""
    try:
        if urlsplit(url).scheme not in ("http", "https"):
            raise _RefusedError("an image must be a data: URL, such as data:image/png;base64,..., or a web address")
        if network.disable_fetch_requests:
            message = "this server fetches no images: send a data: URL, or set network.disable_fetch_requests to false"
            raise _RefusedError(message)
        return await _follow(url, network, max_bytes)
    except (_RefusedError, ValueError) as error:
        raise ApiError(f"{field}: {error}", param=field or None, code="invalid_image_url") from None


def is_public(address: str) -> bool:
    """Return whether an IP address is on the internet. An IPv6 address that wraps an IPv4 one is judged by that."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(parsed, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    return parsed.is_global and not parsed.is_multicast and not parsed.is_reserved


async def _follow(url: str, network: Network, max_bytes: int) -> bytes:
    """Return the body. Redirects are followed here, because each host needs a session with its own trust."""
    import aiohttp
    from yarl import URL

    target = URL(url)
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            async with (
                _session(trusted=target.host in network.allowed_fetch_hosts) as session,
                session.get(target, allow_redirects=False) as response,
            ):
                if response.status in _REDIRECTS and "location" in response.headers:
                    target = target.join(URL(response.headers["location"]))
                    continue
                if response.status != 200:
                    raise _RefusedError(f"the image's server answered with status {response.status}")
                body = bytearray()
                async for chunk in response.content.iter_chunked(2**16):
                    body += chunk
                    if len(body) > max_bytes:
                        raise _RefusedError("the fetched images are too large (limits.max_body_bytes)")
                return bytes(body)
        except aiohttp.ClientError as error:
            raise _RefusedError(f"the image could not be fetched: {type(error).__name__}") from None
    raise _RefusedError(f"the address redirects more than {_MAX_REDIRECTS} times")


def _session(*, trusted: bool) -> "ClientSession":
    """Return a session that connects only to public addresses, unless the operator has `trusted` the host."""
    import aiohttp

    def open_socket(info: tuple[Any, ...]) -> socket.socket:
        family, kind, protocol, _, address = info
        if not (trusted or is_public(address[0])):
            raise _RefusedError("the address is private, and its host is not in network.allowed_fetch_hosts")
        return socket.socket(family, kind, protocol)

    # Without a delay, a host's addresses are tried one at a time, and a refusal ends the fetch.
    connector = aiohttp.TCPConnector(socket_factory=open_socket, happy_eyeballs_delay=None)
    return aiohttp.ClientSession(connector=connector, headers={"user-agent": "tabby-core"})
