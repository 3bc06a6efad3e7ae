"""Decides what becomes of each image in a conversation: the model reads it, it becomes a note, or it is refused.

An image that the model cannot read is refused if the user has just sent it, and so can send the message without it.
Anywhere else it becomes a note, because a client sends its whole history again, and every later turn would fail too.

A note is a sentence that tells the model that an image was there. A mark is a numbered stand-in for an image that the
model reads, which keeps its place in the text while the template is rendered.
"""

import asyncio
from itertools import pairwise

from msgspec import structs

from tabby_core.api import ApiError, Attachment, Conversation, GenerationRequest, Message, text_of_block
from tabby_core.config.layers import Configuration
from tabby_core.generation.images.checks import CheckedImage, check_image
from tabby_core.generation.images.fetching import fetch
from tabby_core.models.model import Model
from tabby_core.prompt.images import image_mark
from tabby_core.runtime.request_context import current_request

_NOTE = text_of_block({"type": "image"})
_ROLES_WITH_IMAGES = ("user", "tool")


async def take_attachments(
    request: GenerationRequest, model: Model, config: Configuration
) -> tuple[GenerationRequest, list[CheckedImage]]:
    """Return the request with a mark or a note in each image's place, and the marked images by their numbers."""
    conversation = request.prompt
    if not isinstance(conversation, Conversation) or not any(one.attachments for one in conversation.messages):
        return request, []
    messages = list(conversation.messages)
    just_sent = _just_sent(messages)
    new_attachments = () if just_sent is None else messages[just_sent].attachments
    if new_attachments and not model.media_types:
        raise _no_vision(new_attachments[0], model)
    readable = [bool(model.media_types) and message.role in _ROLES_WITH_IMAGES for message in messages]
    count = sum(len(message.attachments) for message, is_read in zip(messages, readable, strict=True) if is_read)
    limit = config.limits.max_images
    if count > limit:
        raise ApiError(f"there are {count} images, and the limit is {limit} (limits.max_images)", param="messages")
    reader = _ImageReader(model, config)
    for index, message in reversed(list(enumerate(messages))):  # the newest get the time for fetching first
        if readable[index]:
            texts = [await reader.mark(attachment, is_new=index == just_sent) for attachment in message.attachments]
        else:
            texts = [_NOTE for _ in message.attachments]
        messages[index] = _filled(message, texts)
    if context := current_request.get():
        context.omitted_images = sum(len(one.attachments) for one in conversation.messages) - len(reader.images)
    return structs.replace(request, prompt=structs.replace(conversation, messages=messages)), reader.images


class _ImageReader:
    """Reads the images of one request. Together they get the time and the bytes that one request may fetch."""

    def __init__(self, model: Model, config: Configuration) -> None:
        self.images: list[CheckedImage] = []
        self._model = model
        self._config = config
        self._fetched: dict[str, bytes] = {}
        self._bytes_left = config.limits.max_body_bytes
        self._seconds_left = config.limits.max_fetch_seconds

    async def mark(self, attachment: Attachment, *, is_new: bool) -> str:
        """Read the image, and return its mark. A bad one gives the note, or raises if the user has just sent it."""
        try:
            if attachment.url and attachment.url[:5].lower() != "data:":
                attachment = structs.replace(attachment, data=await self._fetch(attachment), url="")
            self.images.append(await check_image(attachment, self._model, self._config.limits.max_image_pixels))
        except ApiError as error:
            if is_new or error.status != 400:
                raise
            return _NOTE
        return image_mark(len(self.images) - 1)

    async def _fetch(self, attachment: Attachment) -> bytes:
        url, clock = attachment.url, asyncio.get_running_loop().time
        if url not in self._fetched:
            began = clock()
            try:
                async with asyncio.timeout(self._seconds_left):
                    self._fetched[url] = await fetch(url, attachment.field, self._config.network, self._bytes_left)
            except TimeoutError:
                seconds = self._config.limits.max_fetch_seconds
                message = f"the images did not arrive within {seconds:g} seconds (limits.max_fetch_seconds)"
                raise ApiError(message, param="messages", code="invalid_image_url") from None
            finally:
                self._seconds_left -= clock() - began
            self._bytes_left -= len(self._fetched[url])
        return self._fetched[url]


def _just_sent(messages: list[Message]) -> int | None:
    """Return the index of the last turn if the user has written it, or else None."""
    turns = [index for index, message in enumerate(messages) if message.role not in ("system", "developer")]
    if not turns or messages[turns[-1]].role != "user":
        return None
    follows_result = len(turns) > 1 and messages[turns[-2]].role == "tool"  # agents send a tool's images as the user
    return None if follows_result else turns[-1]


def _no_vision(attachment: Attachment, model: Model) -> ApiError:
    field = attachment.field or "messages"
    reason = f"an image is not supported, only text: the model '{model.name}' has no vision on this backend"
    reason += f" ({model.engine.why_no_vision})" if model.engine.why_no_vision else ""
    return ApiError(f"{field}: {reason}", param=field, code="unsupported_content")


def _filled(message: Message, texts: list[str]) -> Message:
    """Put these marks and notes in the places of the attachments."""
    if not texts:
        return message
    offsets = [0, *(attachment.offset for attachment in message.attachments), len(message.content)]
    *parts, last_part = (message.content[start:end] for start, end in pairwise(offsets))
    # Line breaks join the client's parts. Templates print none around an image, but a note is text, and keeps them.
    if _NOTE not in texts:
        parts = [part.strip("\n") for part in parts]
        last_part = last_part.lstrip("\n")
    content = "".join(part + text for part, text in zip(parts, texts, strict=True)) + last_part
    return structs.replace(message, content=content, attachments=())
