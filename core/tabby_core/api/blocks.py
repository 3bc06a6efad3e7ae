"""Turns content blocks that the model cannot read, such as images and blocks of unknown types, into text.

A client sends its whole history with every request. If the server refused one block, every later turn of that
conversation would fail too, so protocols put a short note in the block's place.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tabby_core.api.errors import ApiError
from tabby_core.api.requests import JsonObject, Message

_MEDIA = {"image": "an image", "screenshot": "an image", "audio": "audio", "video": "a video"}
_FILES = {"file": "a file", "document": "a document"}
_BOOKKEEPING = re.compile("type|role|status|signature|cache_control|(.*_)?id")
_ENCODED = re.compile(r"data:[^,\s]{0,200};base64,.*|[A-Za-z0-9+/_-]{80,}={0,2}", re.DOTALL)


def text_of_block(block: JsonObject) -> str:
    """Return a note for media, such as an image. For any other block, return its type and whatever text it holds."""
    if medium := _medium(block):
        return f"[Here was {medium}, which this model cannot read.]"
    return "\n".join([f"[{block.get('type') or 'block'!s:.80}]", *_texts_in(block)])


def refuse_first_media(messages: Sequence[Message], blocks: Iterable[tuple[JsonObject, str]]) -> None:
    """Raise `ApiError` if the conversation is a single user message and that message holds media.

    System and developer messages do not count. At that point there is no history to lose, so the user can send the
    message again without the media. `blocks` are the blocks of the last message, each with its path in the request.
    """
    if [message.role for message in messages if message.role not in ("system", "developer")] != ["user"]:
        return
    for block, field in blocks:
        if _medium(block):
            reason = f"content of type {block['type']!r:.40} is not supported, only text"
            raise ApiError(f"{field}: {reason}", param=field, code="unsupported_content")


def _medium(block: JsonObject) -> str:
    """Return a phrase such as "an image" for a block of media, and "" for any other block."""
    words, source = str(block.get("type")).split("_"), block.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return ""
    media = [_MEDIA[word] for word in words if word in _MEDIA]
    return _FILES.get(words[-1]) or next(iter(media), "")


def _texts_in(value: Any, label: str = "") -> Iterator[str]:
    """Yield the readable text in a JSON value, without bookkeeping keys and base64 data."""
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict) and _medium(item):
                yield text_of_block(item)
            elif not _BOOKKEEPING.fullmatch(key):
                yield from _texts_in(item, "" if key.endswith(("text", "content")) else f"{key}: ")
    elif isinstance(value, list):
        for item in value:
            yield from [text_of_block(item)] if isinstance(item, dict) and _medium(item) else _texts_in(item, label)
    elif value not in (None, "") and not _ENCODED.fullmatch(str(value)):
        yield f"{label}{value}"
