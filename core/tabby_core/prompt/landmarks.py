"""Finds the places in a prompt from which later prompts are likely to go on, so that an engine can keep them."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from tabby_core.api import ApiError, Conversation, Message
from tabby_core.runtime.cache_scope import current_scope
from tabby_core.runtime.prefixes import common_prefix

SHORTEST_PREAMBLE = 256  # fewer tokens are not worth a file or a checkpoint

_STAND_IN = "Qconversation"
_REMEMBERED = 16  # preambles


class _Preamble(NamedTuple):
    scope: str
    text: str
    ids: list[int]


class Landmarks:
    """Finds those places for one chat template. `TokenTables` makes it, and any worker thread may use it."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._latest: deque[_Preamble] = deque(maxlen=_REMEMBERED)

    def preamble_length(
        self, conversation: Conversation, render: Callable[[Conversation], str], text: str, ids: list[int]
    ) -> int:
        """Return the length in tokens of the preamble of this prompt, given as `text` and `ids`, or 0 if it is short.

        It is what the prompt shares with one that lacks the conversation, so it has no text of a user or the model.
        """
        instructions = list(takewhile(lambda message: message.role in ("system", "developer"), conversation.messages))
        if len(ids) <= SHORTEST_PREAMBLE or not (instructions or conversation.tools):
            return 0
        scope = current_scope()
        known = next((one for one in tuple(self._latest) if one.scope == scope and text.startswith(one.text)), None)
        if known is None:
            messages = [*instructions, Message("user", _STAND_IN)]
            try:
                bare = render(structs.replace(conversation, messages=messages, continue_final_message=False))
            except ApiError:
                return 0
            preamble, _, _ = bare.partition(_STAND_IN)
            known = _Preamble(scope, preamble, self._encode(preamble)[:-1])  # the last token may join the user's text
            if len(known.ids) >= SHORTEST_PREAMBLE and text.startswith(preamble):
                self._latest.appendleft(known)
        length = common_prefix(known.ids, ids)
        return length if length >= SHORTEST_PREAMBLE else 0

    def turn_edges(self, conversation: Conversation, text: str, length: int) -> tuple[int, ...]:
        """Return the token positions, roughly, at which the user's last message starts and ends.

        `text` is the prompt, which has `length` tokens. A user who edits that message sends a prompt that differs from
        its start. Many templates drop the reasoning of the turns after it once the user writes again, so that prompt
        differs from its end.
        """
        user_texts = (message.content for message in reversed(conversation.messages) if message.role == "user")
        last_user_text = next(user_texts, "").strip()
        start = text.rfind(last_user_text)
        if not last_user_text or start < 0:
            return ()
        end = start + len(last_user_text)
        # Tokens are counted from the end, because `text` does not show how many the images of earlier messages take.
        edges = (length - len(self._encode(text[place:])) - 1 for place in (start, end))
        return tuple(edge for edge in edges if edge > 0)
