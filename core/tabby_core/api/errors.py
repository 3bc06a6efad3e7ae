"""The exceptions that plugins raise and catch: `SetupError` for the operator, and `ApiError` for a client."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

_PATH = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class SetupError(Exception):
    """A problem that the operator can fix, such as a wrong setting. The command line prints it without a traceback."""


class ApiError(Exception):
    """An error that ends one request. The route sends it to the client in the shape of its own protocol.

    `status` is the HTTP status, `code` is a name that programs can match, and `param` is the request's field at fault.
    """

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param


class ContextOverflowError(ApiError):
    """The prompt is too long for the model's context. Agents recognise this error and shorten their history."""

    def __init__(
        self, prompt_tokens: int | None, limit: int | None, detail: str = "", *, param: str | None = None
    ) -> None:
        size = f"{limit} tokens" if limit else "exceeded"
        count = f", and the prompt has {prompt_tokens} tokens" if prompt_tokens else ""
        message = f"This model's maximum context length is {size}{count}. {detail}"
        super().__init__(message.strip(), code="context_length_exceeded", param=param)
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class EngineError(ApiError):
    """The engine failed this request, through no fault of the client."""

    def __init__(self, message: str, *, status: int = 500) -> None:
        super().__init__(message, status=status, code="engine_error")


def invalid_field(error: msgspec.ValidationError, field: str = "") -> ApiError:
    """Return a 400 that names the field which msgspec refused. `field` is the path of the value that msgspec read."""
    reason = str(error)
    inner_path = ""
    if located := _PATH.fullmatch(reason):
        reason, inner_path = located.groups()
    if missing := _MISSING.fullmatch(reason):
        return missing_field(f"{field}{inner_path}.{missing[1]}".lstrip("."))
    path = (field + inner_path).lstrip(".")
    return ApiError(f"{path or 'the body'}: {reason[:300]}", param=path or None, code="invalid_value")


def missing_field(field: str) -> ApiError:
    """Return the 400 for a request that lacks the field at this path."""
    return ApiError(f"{field}: this field is required", param=field, code="invalid_value")


def unsupported_field(field: str, reason: str, code: str = "unsupported_parameter") -> ApiError:
    """Return the 400 for a field that the server cannot honour. `reason` should say what to do instead."""
    return ApiError(f"{field} is not supported: {reason}", param=field, code=code)


def read_field(value: object, shape: type[T], field: str = "", *, strict: bool = True) -> T:
    """Convert the part of a request at this path, or raise `invalid_field`. Unless `strict`, "4" and 4.0 pass for 4."""
    try:
        return msgspec.convert(value, shape, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_field(error, field) from None
