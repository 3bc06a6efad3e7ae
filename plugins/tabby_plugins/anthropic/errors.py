"""Converts errors to Anthropic's shape, with the exact phrases that its clients match."""

from tabby_core.api import ApiError, ContextOverflowError, JsonObject

THREAD_UNSUPPORTED = "thread_unsupported_request"  # this code makes the SDK resend the whole conversation

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(error: ApiError) -> JsonObject:
    kind = _KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if isinstance(error, ContextOverflowError):
        sizes = f"{error.prompt_tokens} tokens > {error.limit} maximum"
        message = f"prompt is too long: {sizes if error.prompt_tokens and error.limit else message}"
    details = {"details": {"error_code": error.code}} if error.code == THREAD_UNSUPPORTED else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
