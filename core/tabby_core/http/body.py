"""Reads and decodes a request's body, within the limits."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
from litestar.types import Receive

from tabby_core.api import ApiError, invalid_field
from tabby_core.runtime.json_depth import nests_deeper


def _integer_if_whole(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_WITH_INTEGERS = msgspec.json.Decoder(float_hook=_integer_if_whole)


class ClientLeftError(Exception):
    """The client disconnected before its body had arrived."""


class _Salted(msgspec.Struct):
    cache_salt: str | None = None


class SizeLimit(NamedTuple):
    """The most bytes that a body may have, before and after it is decompressed."""

    setting: str
    most: int

    def check(self, size: float) -> None:
        if size > self.most:
            message = f"the body is over {self.most} bytes (limits.{self.setting})"
            raise ApiError(message, status=413, code="body_too_large")


async def read_body(receive: Receive, headers: Mapping[str, str], limit: SizeLimit) -> bytes:
    """Return the body, or raise a 413 as soon as it is known to pass the limit."""
    declared_size = headers.get("content-length", "")
    if declared_size.isdecimal():
        limit.check(float(declared_size))  # HTTP allows more leading zeros than `int` reads
    parts = []
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientLeftError
        parts.append(message["body"])
        size += len(message["body"])
        limit.check(size)
        if not message.get("more_body"):
            return b"".join(parts)


def check_depth(body: bytes, limit: int) -> None:
    if nests_deeper(body, limit):
        raise ApiError(f"the JSON nests deeper than {limit} levels (limits.max_json_depth)", code="json_too_deep")


def cache_salt_in(body: bytes) -> str:
    """Return the `cache_salt` of a JSON object. It is read here so that it works on every route of every plugin."""
    if b"cache_salt" not in body or not body.lstrip().startswith(b"{"):
        return ""
    return str(decode(body, _Salted).cache_salt or "")


def decode(body: bytes, shape: Any) -> Any:
    try:
        return _decode_with_whole_floats(body, shape)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _decode_with_whole_floats(body: bytes, shape: Any) -> Any:
    """Take 40.0 where an integer is wanted, as JSON Schema does. Elsewhere, as in a tool's schema, it stays 40.0."""
    try:
        return _decoder(shape).decode(body)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
    # The lax decoder would also take "40", so the strict one first checks a copy that has integers for such floats.
    with_integers = msgspec.json.encode(_WITH_INTEGERS.decode(body))
    _decoder(shape).decode(with_integers)
    return _decoder(shape, strict=False).decode(body)


@cache
def _decoder(shape: Any, *, strict: bool = True) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, strict=strict)
