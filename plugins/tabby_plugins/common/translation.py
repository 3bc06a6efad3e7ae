"""The rules that several protocols share when they translate a request to the core's types."""

from collections.abc import Sequence

from msgspec.structs import replace

from tabby_core.api import Conversation, Message
from tabby_plugins.common.fields import paragraphs


def with_forced_call(conversation: Conversation, *names: str) -> Conversation:
    """Apply a tool choice that names a tool. The reply must then be exactly one call, of a tool in `names`."""
    return replace(conversation, tool_choice="required", allowed_tools=names, parallel_calls=False)


def joined_reply(pieces: Sequence[Message]) -> list[Message]:
    """Return the reasoning, texts and calls of one reply as one message, or no message if they are all empty."""
    content = paragraphs(piece.content for piece in pieces)
    reasoning = paragraphs(piece.reasoning for piece in pieces)
    calls = tuple(call for piece in pieces for call in piece.calls)
    return [Message("assistant", content, reasoning, calls)] if content or reasoning or calls else []


def token_limit(asked: int | None) -> int | None:
    """Convert a limit in which -1 means none, and 0 only fills the cache with the prompt."""
    if asked == 0:  # no engine reads a prompt without sampling a token, so the route asks for one and drops it
        return 1
    return None if asked == -1 else asked
