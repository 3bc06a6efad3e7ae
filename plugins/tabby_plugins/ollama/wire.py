"""The conventions that all of Ollama's routes share: errors, times and streams."""

from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from tabby_core.api import ApiError, EventStream, JsonObject, json_line


def ollama_error(error: ApiError) -> JsonObject:
    return {"error": error.message}


def answering_name(asked: str | None, own: str) -> str:
    """Return the name of the model that answered, with the tag that /api/tags gives it if the client used that."""
    return asked if asked == f"{own}:latest" else own


def timestamp(seconds: float) -> str:
    """Return a Unix time in the format of RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def single_reply(reply: JsonObject, stream: bool | None) -> JsonObject | EventStream:
    async def lines() -> AsyncGenerator[bytes, None]:
        yield json_line(reply)

    return reply if stream is False else EventStream(lines(), json_lines=True)
