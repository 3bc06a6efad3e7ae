"""Helpers that validate one part of a request, such as an item whose shape depends on its `type`."""

from typing import TypeVar

import msgspec

from tabby_core.api import ApiError, JsonObject

T = TypeVar("T")


def read(value: JsonObject, shape: type[T], field: str) -> T:
    """Return the value converted to `shape`, or raise an `ApiError` that names the invalid field under `field`."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        field += path.removesuffix("`")
        raise ApiError(f"{field}: {reason[:300]}", param=field, code="invalid_value") from None


def unsupported(field: str, reason: str) -> ApiError:
    return ApiError(f"{field} is not supported: {reason}", param=field, code="unsupported_parameter")
