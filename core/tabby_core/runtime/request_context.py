"""What the log, the caches and the queues know about the HTTP request that the running code serves."""

import re
import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import ApiError

_USABLE_ID = re.compile(r"[!-~]{1,128}")  # printable ASCII without spaces
_SHORTEST_SECRET = 8  # clients send words such as "none" where no key is needed, and hiding those would garble the log


class KeyLimits(Struct, frozen=True, omit_defaults=True):
    """What the operator allows one key. None means no limit."""

    max_requests: Annotated[int, Meta(ge=1)] | None = None  # at once
    models: tuple[str, ...] | None = None  # names or aliases


class RequestContext:
    """One HTTP request's id, its caller and its error. It is made on the event loop."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        """`headers` has its names in lower case."""
        self.headers = headers
        self.presented_keys = _keys_in(headers)
        clients_id = headers.get("x-request-id", "").strip()
        is_usable = _USABLE_ID.fullmatch(clients_id) and self.without_keys(clients_id) == clients_id
        self.id = clients_id if is_usable else f"req_{secrets.token_hex(8)}"
        self.key_id = self.key_name = ""
        self.key_limits = KeyLimits()
        self.seconds_loading = 0.0  # how long it has waited for models to load
        self.omitted_images = 0  # how many of its images became notes
        self.cache_scope = ""  # see `runtime/cache_scope.py`
        self.error: ApiError | None = None  # why the request was refused, or why its reply broke off
        self.started = time.monotonic()
        self.is_open = True  # a task that the request started may outlive it, and then logs without its id

    def without_keys(self, text: str) -> str:
        """Return the text without the keys in this request's headers, which a client may repeat elsewhere."""
        for key in self.presented_keys:
            if len(key) >= _SHORTEST_SECRET:
                text = text.replace(key, "[key]")
        return text

    def log_fields(self) -> dict[str, object]:
        """Return the `extra` for a line about this request that is logged from outside its context."""
        return {"request_id": self.id, "key_name": self.key_name}


def _keys_in(headers: Mapping[str, str]) -> list[str]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer_token = credentials if scheme.lower() == "bearer" else None
    given = (bearer_token, headers.get("x-api-key"), headers.get("x-admin-key"))
    return [key.strip() for key in given if key]


current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)


def open_request() -> RequestContext | None:
    """Return the present request, unless the running code has outlived it."""
    context = current_request.get()
    return context if context and context.is_open else None


def current_caller() -> str:
    """Return the id of the present request's key, which is empty if there is none."""
    context = current_request.get()
    return context.key_id if context else ""


def note_error(error: ApiError | None) -> None:
    """Give the log the reason why the present request fails. It is logged once, when the request ends."""
    if context := current_request.get():
        # It keeps a copy, because the error's traceback may refer to a model that is to be unloaded.
        context.error = error and ApiError(error.message, status=error.status, code=error.code)


def without_keys(text: str) -> str:
    context = current_request.get()
    return context.without_keys(text) if context else text
