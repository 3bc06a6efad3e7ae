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
        """Store a reply with calls as the model wrote it, so that the next prompt matches the engine's cache.

        `output` is the raw output, or empty if that has more in it than the client got. It is stored only if the chat
        template cannot print calls, because the server then writes them into the next prompt itself.
        """
        if not self.complete:
            return
        reply = Reply.of(self.events)
        thought = text = ""
        if not chat.traits.prints_calls and output:
            if not reply.reasoning:
                text = output
            elif chat.style.tags:  # without tags, the reasoning cannot be cut off, so no text is stored
                _, closer = chat.style.tags
                thought, _, text = output.partition(closer)
            # The stored text goes into a prompt unescaped, where these would become control tokens.
            if any(token in text for token in (*chat.hidden_tokens, *chat.stop_tokens)):
                text = ""
        chat.past_calls.remember(Generated(reply.calls, reply.content, text, thought))
