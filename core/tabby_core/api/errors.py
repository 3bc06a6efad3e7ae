"""The errors that cross a plugin's boundary."""

import re

import msgspec

_PATH = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class SetupError(Exception):
    """A fault that the operator can fix. The command line prints it as one line."""


class ApiError(Exception):
    """Ends one request. Its route puts it into the shape of its own protocol."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param


class ContextOverflowError(ApiError):
    """The prompt does not fit. Agents recognise this error and compact their history."""

    def __init__(self, prompt_tokens: int | None, limit: int | None, detail: str = "") -> None:
        size = f"{limit} tokens" if limit else "exceeded"
        count = f", and the prompt has {prompt_tokens} tokens" if prompt_tokens else ""
        message = f"This model's maximum context length is {size}{count}. {detail}"
        super().__init__(message.strip(), code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class EngineError(ApiError):
    """The engine failed this request, through no fault of the client."""

    def __init__(self, message: str, *, status: int = 500) -> None:
        super().__init__(message, status=status, code="engine_error")


def invalid_field(error: msgspec.ValidationError) -> ApiError:
    """Turn an error of msgspec into a 400 that names the request's field."""
    reason, path = match.groups() if (match := _PATH.fullmatch(str(error))) else (str(error), "")
    if missing := _MISSING.fullmatch(reason):
        reason, path = "this field is required", f"{path}.{missing[1]}".lstrip(".")
    return ApiError(f"{path or 'the body'}: {reason[:300]}", param=path or None, code="invalid_value")
