"""Counts a reply's calls, and remembers their exact text for the next prompt."""

import logging

from tabby_core.api import CallEnd, CallStart, Event, Reply
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.prompt.past_calls import Generated

logger = logging.getLogger(__name__)


class ReplyCalls:
    """The calls of one reply so far. A `RunningGeneration` makes it and feeds it, on the event loop."""

    def __init__(self, model: str) -> None:
        self.complete = 0
        self.broken = 0
        self.events: list[Event] = []
        self._model = model

    def count(self, end: CallEnd) -> None:
        if end.status == "complete":
            self.complete += 1
        elif end.status == "broken":
            self.broken += 1
            name = next(event.name for event in reversed(self.events) if isinstance(event, CallStart))
            logger.warning("%s broke off a call to %s, which is passed on with its JSON unclosed", self._model, name)

    def remember(self, chat: ChatSetup, output: str) -> None:
        """Store a reply that has calls. `output` is its raw text, or empty if the client did not get all of that."""
        if not self.complete:
            return
        reply = Reply.of(self.events)
        # The raw text is needed only if the template cannot print calls, as the server then writes them itself.
        thought, text = _split_output(output, reply, chat) if output and not chat.traits.prints_calls else ("", "")
        chat.past_calls.remember(Generated(reply.calls, reply.content, text, thought))


def _split_output(output: str, reply: Reply, chat: ChatSetup) -> tuple[str, str]:
    """Return the raw text before and after the reasoning's closing tag. A part that must not be stored is empty."""
    if not reply.reasoning:
        reasoning, answer = "", output
    elif chat.style.tags:
        _, closer = chat.style.tags
        reasoning, _, answer = output.partition(closer)
    else:  # without tags, the reasoning cannot be cut off
        return "", ""
    # The stored answer goes into a prompt unescaped, where these would become control tokens.
    is_unsafe = any(token in answer for token in (*chat.hidden_tokens, *chat.stop_tokens))
    return reasoning, "" if is_unsafe else answer
