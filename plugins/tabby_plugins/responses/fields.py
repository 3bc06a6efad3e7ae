"""The error for a field that this server refuses."""

from tabby_core.api import ApiError


def unsupported(field: str, reason: str) -> ApiError:
    return ApiError(f"{field} is not supported: {reason}", param=field, code="unsupported_parameter")
