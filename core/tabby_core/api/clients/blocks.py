"""Turns the content blocks of the chat protocols into a message's text and attachments.

A client sends its whole history with every request. If the server refused one block, every later turn of that
conversation would fail too, so a block that the model cannot read becomes a short note.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import structs

from tabby_core.api.errors import ApiError
from tabby_core.api.media import Attachment
from tabby_core.api.requests import JsonObject, Message

_MEDIA = {"image": "an image", "screenshot": "an image", "audio": "audio", "video": "a video"}
_FILES = {"file": "a file", "document": "a document"}
_BOOKKEEPING = re.compile("type|role|status|signature|cache_control|(.*_)?id")
_ENCODED = re.compile(r"data:[^,\s]{0,200};base64,.*|[A-Za-z0-9+/_-]{80,}={0,2}", re.DOTALL)
# While a protocol joins a message's blocks as texts, an image is the stand-in _IMAGE + field + _END + URL + _END. Both
# marks are secret, so no client can write them.
_IMAGE, _END = f"image{secrets.token_hex(12)}", f"end{secrets.token_hex(12)}"


def text_or_image(block: JsonObject, field: str) -> str:
    """Return `text_of_block`, or for an image a stand-in, which `with_attachments` replaces in the joined message."""
    url = _image_url(block)
    return f"{_IMAGE}{field}{_END}{url}{_END}" if url else text_of_block(block)


def with_attachments(message: Message) -> Message:
    """Return the message with an attachment in place of each stand-in that `text_or_image` gave."""
    if _IMAGE not in message.content:
        return message
    text, *images = message.content.split(_IMAGE)
    attachments = []
    for image in images:
        field, url, text_after = image.split(_END)
        attachments.append(Attachment(offset=len(text), url=url, field=field))
        text += text_after
    return structs.replace(message, content=text, attachments=tuple(attachments))


def text_of_block(block: JsonObject) -> str:
    """Return a note for media, such as an image. For any other block, return its type and whatever text it holds."""
    if medium := _medium(block):
        return f"[Here was {medium}, which this model cannot read.]"
    return "\n".join([f"[{block.get('type') or 'block'!s:.80}]", *_texts_in(block)])


def refuse_first_media(messages: Sequence[Message], blocks: Iterable[tuple[JsonObject, str]]) -> None:
    """Raise `ApiError` if the conversation is a single user message and that holds media other than images.

    System and developer messages do not count. At that point there is no history to lose, so the user can send the
    message again without the media. `blocks` are the blocks of the last message, each with its path in the request.
    A block that became an attachment passes, since only the core knows whether the model has vision.
    """
    roles = [message.role for message in messages if message.role not in ("system", "developer")]
    if roles != ["user"]:
        return
    attached = {attachment.field for message in messages for attachment in message.attachments}
    for block, field in blocks:
        if _medium(block) and field not in attached:
            reason = f"content of type {block['type']!r:.40} is not supported, only text and images with data or a URL"
            raise ApiError(f"{field}: {reason}", param=field, code="unsupported_content")


def _image_url(block: JsonObject) -> str:
    """Return the URL in an image block of OpenAI's or Anthropic's APIs, or "" for any other block."""
    match block:
        case {"type": "image_url" | "input_image" | "computer_screenshot", "image_url": str(url) | {"url": str(url)}}:
            return url
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return url
        case {"type": "image", "source": {"type": "base64", "data": str(data)}} | {"type": "image", "data": str(data)}:
            return f"data:;base64,{data}"
    return ""


def _medium(block: JsonObject) -> str:
    """Return a phrase such as "an image" for a block of media, and "" for any other block."""
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return ""
    type_words = str(block.get("type")).split("_")
    media = (_MEDIA[word] for word in type_words if word in _MEDIA)
    return _FILES.get(type_words[-1]) or next(media, "")


def _texts_in(value: Any, label: str = "") -> Iterator[str]:
    """Yield the readable text in a JSON value, without bookkeeping keys and base64 data."""
    if isinstance(value, dict) and _medium(value):
        yield text_of_block(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not _BOOKKEEPING.fullmatch(key):
                yield from _texts_in(item, label="" if key.endswith(("text", "content")) else f"{key}: ")
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, label)
    elif value not in (None, "") and not _ENCODED.fullmatch(str(value)):
        yield f"{label}{value}"
