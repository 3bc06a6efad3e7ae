"""Keeps the cached work of one API key from serving another.

A cache hit shows in a reply's counts and in its time. A caller who shared a cache could therefore test guesses at
another's prompt. So each request has a scope, and every cache of clients' text or images has that scope in its keys.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import cachetools

from tabby_core.runtime.request_context import current_request

P = ParamSpec("P")
T = TypeVar("T")


def scope_of(key_id: str, cache_salt: str) -> str:
    """Return the scope of a key's requests with this salt. It is empty if there is neither a key nor a salt."""
    return hashlib.sha256(f"cache\0{key_id}\0{cache_salt}".encode()).hexdigest() if key_id or cache_salt else ""


def current_scope() -> str:
    """Return the scope of the request that the running code serves, on the event loop or on a worker."""
    context = current_request.get()
    return context.cache_scope if context else ""


def scoped_lru_cache(size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Do what `functools.lru_cache` does, but give a result only to the scope for which it was computed."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @lru_cache(size)
        def cached(_scope: str, /, *arguments: Any, **options: Any) -> T:
            return function(*arguments, **options)

        @wraps(function)
        def in_scope(*arguments: Any, **options: Any) -> T:
            return cached(current_scope(), *arguments, **options)

        return in_scope

    return decorate


def scoped_cache(
    cache: cachetools.Cache[Hashable, Any], key: Callable[..., Hashable]
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Do as `scoped_lru_cache` with this cache, and with the key that `key` makes of a call's positional arguments."""
    return cachetools.cached(cache, lambda *arguments: (current_scope(), key(*arguments)), threading.Lock())
