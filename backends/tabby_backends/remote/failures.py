"""Translates an engine's error, which comes as a status or as an event, into the error that our client gets."""

import json
import re

from tabby_core.api import ApiError, ContextOverflowError, EngineError, JsonObject

_MAX_QUOTED = 500
# Only llama-server gives an overflow's sizes as fields. The others use a sentence that changes with the release.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|max_model_len|maximum (model|allowed) length", re.IGNORECASE)
_LIMIT = re.compile(r"(?:(?:context|model|allowed) (?:length|size)(?: is| of)?(?: only)? \(?|max_model_len=)(\d+)")
# The prompt's size stands before or after the words. It may be only a lower bound, as in "at least 97 input tokens".
_PROMPT = re.compile(
    r"(?P<is_bound>at least )?(?P<before>\d+) (?:input tokens|tokens from the input|in the messages|in your prompt)"
    r"|(?:[Ii]nput|[Ii]nput length|request|prompt) \((?:length )?(?P<after>\d+)"
)
_ADDRESS = re.compile(r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?|\[[\da-fA-F:]+\]:\d+|\b[a-zA-Z][\w.-]*:\d{2,5}\b")
_TOKEN_IDS_REFUSED = (
    "The router in front of the remote engine does not take token ids. Use vllm-router instead. Or remove "
    "tokenizer.json from the model's folder to send text, in which a user's control tokens get a zero-width space."
)
_BLAMES_OUTPUT = re.compile(r"max_tokens|output tokens|the completion")


class RemoteError(EngineError):
    """A failure of the engine. Its own words are for the log alone, since they may name hosts or quote other users."""

    def __init__(self, message: str, status: int = 502, engines_words: str = "") -> None:
        super().__init__(message, status=status)
        self.engines_words = engines_words


class DisconnectedError(RemoteError):
    """The engine is away for the moment. Before the first token, another try is safe."""


class RefusedRequestError(ApiError):
    """The engine says that the request is at fault."""


class TooManyTokensError(ContextOverflowError):
    """The prompt may fit, but not with as many tokens after it as were asked for."""

    def shrink(self, max_tokens: int) -> int:
        """Return the `max_tokens` to ask for next. It is always smaller, and is 0 if there is no room."""
        room = self.limit - (self.prompt_tokens or 0) if self.limit else max_tokens
        return room if room < max_tokens else max_tokens // 2


def read_refusal(body: str, status: int | None, *secrets: str) -> ApiError:
    """Return the error for our client, which shows none of the secrets. An event has no status, but a `code`."""
    fields = _error_fields(body)
    message = str(fields.get("message") or fields.get("detail") or body)
    unmasked = _short_line(message)  # only for matching, since a secret such as "x" is also a part of "context"
    for secret in filter(None, secrets):
        message = message.replace(secret, "***")
    words = _short_line(message)
    quoted = _ADDRESS.sub("***", words)
    code = str(fields.get("code"))
    if not status:
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500

    if status in (401, 403):
        return EngineError(f"The remote engine refused the server's remote_api_key (HTTP {status}).", status=502)
    if status == 429:
        return ApiError(f"The remote engine is busy: {quoted}", status=429, code="rate_limit_exceeded")
    if fields.get("type") == "exceed_context_size_error" or code == "context_length_exceeded":
        return _overflow(unmasked, fields)
    if status in (400, 413, 422):
        if _OVERFLOW.search(unmasked):
            return _overflow(unmasked, fields)
        if "StringOrArray" in unmasked:  # A router's parser names this type when it finds ids in place of text.
            return RemoteError(_TOKEN_IDS_REFUSED)
        message = f"The remote engine refused the request: {quoted}"
        return RefusedRequestError(message, status=413 if status == 413 else 400)
    if status in (502, 503):
        return DisconnectedError(f"The remote engine is not available (HTTP {status}).", status, words)
    advice = "Check remote_url and remote_model." if status < 500 else "The server's log has its message."
    status_for_client = 504 if status in (408, 504) else 502
    return RemoteError(f"The remote engine failed (HTTP {status}). {advice}", status_for_client, words)


def describe_for_log(error: ApiError) -> str:
    words = error.engines_words if isinstance(error, RemoteError) else ""
    return f"{error.message} It said: {words}" if words else error.message


def _short_line(message: str) -> str:
    if len(message) > _MAX_QUOTED:  # The last word goes too, as `_ADDRESS` would miss an address that is cut short.
        message = re.sub(r"[\w.:\[\]-]*$", "...", message[:_MAX_QUOTED], count=1)
    return " ".join(message.split())


def _error_fields(body: str) -> JsonObject:
    """Return an error's fields, which engines put under the key "error" or at the top, or none if it is not JSON."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    match parsed:
        case {"error": dict(fields)}:
            return fields
        case {"error": str(message)}:
            return {"message": message, "code": parsed.get("code")}
    return parsed if isinstance(parsed, dict) else {}


def _overflow(message: str, fields: JsonObject) -> ContextOverflowError:
    """Return the error for a full context, with those of the sizes that the engine gave."""
    match fields:
        case {"n_prompt_tokens": int(count), "n_ctx": int(size)}:
            return ContextOverflowError(count, size)
    limit_match = _LIMIT.search(message)
    limit = int(limit_match[1]) if limit_match else None
    least_prompt_tokens = 0
    prompt_tokens = None
    if prompt_match := _PROMPT.search(message):
        least_prompt_tokens = int(prompt_match["before"] or prompt_match["after"])
        if not prompt_match["is_bound"]:
            prompt_tokens = least_prompt_tokens
    prompt_may_fit = limit is None or least_prompt_tokens < limit
    if prompt_may_fit and _BLAMES_OUTPUT.search(message):
        return TooManyTokensError(prompt_tokens, limit)
    return ContextOverflowError(prompt_tokens, limit)
