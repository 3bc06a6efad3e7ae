"""Makes opencode compact its history and go on, without an error, when a prompt is too long for the model's context.

opencode compacts on `context_length_exceeded` too, but it also reports the error, and `opencode run` then exits with
status 1. It compacts silently when a reply's usage is beyond the context length in its config. So the server first
sends an empty reply with the prompt's length. If its config has no length, opencode asks again, and gets the error.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from tabby_core.api import ApiError, ContextOverflowError, HttpRequest, Models, Usage, openai_error, sse
from tabby_plugins.openai import choices
from tabby_plugins.openai.chat_request import ChatRequest

logger = logging.getLogger(__name__)

_SESSION_HEADER = "x-opencode-session-id"


class OpencodeCompaction:
    """Asks opencode to compact, once for each history."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._asked: deque[tuple[str, int, int]] = deque(maxlen=1024)  # session, message count and tokens

    def reply(self, request: HttpRequest, error: ContextOverflowError) -> AsyncGenerator[bytes, None] | None:
        """Return the stream to send in place of the error, or None if the client must get the error."""
        body: ChatRequest = request.body
        session = request.headers.get(_SESSION_HEADER)
        tokens = error.prompt_tokens or error.limit
        # opencode's requests for a title or a summary have no tools. It compacts after neither.
        if not (session and tokens and body.stream and body.tools):
            return None
        # A compaction leaves one reply, the summary. So it cannot help a history that has at most one reply or result.
        if sum(message.role in ("assistant", "tool") for message in body.messages) <= 1:
            return None
        history = (session, len(body.messages), tokens)
        if history in self._asked:
            return None
        self._asked.append(history)
        logger.info("opencode is asked to compact its history. %s", error.message)
        return _empty_reply(self._models, body.model or "", tokens)


def with_readable_overflow(request: HttpRequest, stream: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Return a stream whose late overflow opencode recognises. Any other client's stream is returned as it is."""
    return _with_error_as_json(stream) if _SESSION_HEADER in request.headers else stream


async def _with_error_as_json(stream: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    # Within a stream, opencode looks for the error's code only in a message that is itself JSON.
    try:
        async with aclosing(stream):
            async for frames in stream:
                yield frames
    except ContextOverflowError as error:
        message = msgspec.json.encode({"type": "error"} | openai_error(error)).decode()
        raise ApiError(message, code=error.code) from error


async def _empty_reply(models: Models, asked_for: str, prompt_tokens: int) -> AsyncGenerator[bytes, None]:
    model = (await models.describe(asked_for, "generate")).name
    # With any other finish_reason, opencode would take the empty reply for the end of its turn.
    choice = {"index": 0, "delta": {"role": "assistant"}, "finish_reason": "tool_calls"}
    usage = choices.total_usage([Usage(prompt_tokens)], per_prompt=1)
    chunk = choices.envelope("chatcmpl", "chat.completion.chunk", model) | {"choices": [choice], "usage": usage}
    yield sse(chunk) + b"data: [DONE]\n\n"
