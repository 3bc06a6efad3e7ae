"""Writes and reads the `context` of /api/generate, with which a client continues a conversation.

Ollama's is a list of token ids, which clients only pass back. Ours holds the messages, as JSON with four characters in
each number. So the next prompt comes from the chat template, and the model needs no tokenizer.
"""

import json
import struct
from typing import Literal

import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, Message, text_of_block

_IMAGE_NOTE = text_of_block({"type": "image"}) + "\n"


class _Context(Struct):
    version: Literal[1]
    messages: list[tuple[Literal["system", "user", "assistant"], str]]


def write_context(messages: list[Message]) -> list[int]:
    """Return the messages as numbers. An image becomes a note, because it could take a million numbers."""
    texts = [(message.role, _IMAGE_NOTE * len(message.attachments) + message.content) for message in messages]
    data = json.dumps({"version": 1, "messages": texts}).encode()  # it is ASCII, so each number fits a signed int32
    data += b" " * (-len(data) % 4)
    return list(struct.unpack(f">{len(data) // 4}i", data))


def read_context(numbers: list[int]) -> list[Message]:
    try:
        context = msgspec.json.decode(struct.pack(f">{len(numbers)}i", *numbers), type=_Context)
    except (struct.error, ValueError, RecursionError):
        reason = "pass back the whole context of one of its replies, or send the history as messages to /api/chat"
        raise ApiError(f"context does not come from this server: {reason}", param="context") from None
    return [Message(role, text) for role, text in context.messages]
