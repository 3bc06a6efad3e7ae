"""Makes Codex compact its history and go on when the model's context is full.

No error does that: Codex ends its turn on `context_length_exceeded`. Within a turn, it compacts only after a completed
response that needs a follow-up, and whose `total_tokens` is near the context length that Codex assumes. So the server
sends such a response in place of the error.
"""

import logging
from collections import deque

import msgspec
from msgspec import Struct

from tabby_core.api import HttpRequest, JsonObject, Usage
from tabby_plugins.responses.writer import usage_object

logger = logging.getLogger(__name__)

_MORE_THAN_ANY_CONTEXT = 10**9  # the server cannot know which context length Codex assumes
_PROMPTING_ROLES = ("system", "developer", "user")


class _TurnMetadata(Struct):
    """The header `x-codex-turn-metadata`."""

    window_id: str  # it changes with each compaction
    request_kind: str


class CodexCompaction:
    """Asks Codex to compact, at most once for each history."""

    def __init__(self) -> None:
        self._asked: deque[str] = deque(maxlen=1024)  # window ids

    def should_compact(self, request: HttpRequest, history: list[JsonObject], reason: str) -> bool:
        """Return whether Codex is to be asked now, and note that it has been."""
        window_id = _window_id(request)
        # A compaction keeps these roles' messages. If asking cannot help, Codex gets the real error, or it would loop.
        has_nothing_to_compact = all(item.get("role") in _PROMPTING_ROLES for item in history)
        if not window_id or window_id in self._asked or has_nothing_to_compact:
            return False
        self._asked.append(window_id)
        logger.info("Codex is asked to compact its history. %s", reason)
        return True


def as_request_to_compact(response: JsonObject) -> JsonObject:
    """Return a copy of the response that makes Codex compact. It is only for that client, and is never stored."""
    usage = (response["usage"] or usage_object(Usage())) | {"total_tokens": _MORE_THAN_ANY_CONTEXT}
    completed = {"status": "completed", "error": None, "incomplete_details": None}
    return response | completed | {"end_turn": False, "usage": usage}


def _window_id(request: HttpRequest) -> str:
    """Return the id of Codex's history, or "" unless the request is a step of one of Codex's turns."""
    try:
        turn = msgspec.json.decode(request.headers.get("x-codex-turn-metadata", ""), type=_TurnMetadata)
    except msgspec.DecodeError:
        return ""
    # A request for a summary needs the real error, on which Codex drops its oldest item.
    return turn.window_id if turn.request_kind == "turn" else ""
