"""Decides who may use a route."""

import ipaddress
from collections.abc import Collection, Mapping
from pathlib import Path

from tabby_core.api import Access, ApiError
from tabby_core.config.layers import Configuration
from tabby_core.http.keys.api_keys import ApiKeys
from tabby_core.runtime.request_context import RequestContext


class AccessCheck:
    """Checks each request's key or, if keys are off, its host and origin. It runs on the event loop."""

    def __init__(self, config: Configuration, keys_file: Path) -> None:
        self._config = config
        self._keys_file = keys_file
        self._keys = None if config.network.disable_auth else ApiKeys(keys_file)
        self._is_local = _is_loopback(config.network.host)

    def require_keys(self) -> None:
        """Turn keys on, if they are off. Nothing turns them off again. Raises `SetupError` for a bad file."""
        self._keys = self._keys or ApiKeys(self._keys_file)

    def reread_keys(self) -> None:
        if self._keys:
            self._keys.reread()

    def admit(self, context: RequestContext, needed: Access) -> Access:
        """Note the caller's key in the context, and return its access. Raise a 401 or 403 if more is needed."""
        if self._keys is None:
            self._refuse_web_pages(context.headers)
            return "admin"
        presented = context.presented_keys
        key = self._keys.match(presented)
        if key is None:
            if needed == "public":
                return "public"
            message = "the API key is wrong" if presented else "an API key is needed, as a Bearer token or in x-api-key"
            raise ApiError(message, status=401, code="invalid_api_key")
        context.key_id, context.key_name, context.key_limits = key.id, key.name, key.limits
        if needed not in ("public", "user") and key.access != "admin":
            raise ApiError("this route needs the admin key", status=403, code="admin_key_required")
        return key.access

    def _refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        """Without keys, any page in the user's browser could call the server, or rebind its name to this address."""
        network = self._config.network
        host = headers.get("host", "")
        name = _without_port(host)
        is_foreign_host = self._is_local and host and not _is_loopback(name)
        if is_foreign_host and not _is_allowed(name.lower(), list(map(str.lower, network.allowed_hosts))):
            raise ApiError(f"the host {name!r:.100} is not in network.allowed_hosts", status=403, code="foreign_host")
        origin = headers.get("origin")
        if origin is None or _is_allowed(origin, network.allowed_origins):
            return
        _, _, origin_host = origin.partition("://")
        if origin_host != host:
            message = f"the origin {origin!r:.100} is not in network.allowed_origins"
            raise ApiError(message, status=403, code="foreign_origin")


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address, as in [::1]:5000
        return host.removeprefix("[").partition("]")[0]
    return host.partition(":")[0]


def _is_allowed(name: str, allowed: Collection[str]) -> bool:
    return "*" in allowed or name in allowed


def _is_loopback(name: str) -> bool:
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
