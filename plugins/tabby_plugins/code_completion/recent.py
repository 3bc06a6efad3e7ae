"""Remembers each caller's latest suggestions, so that a user who types the start of one gets the rest at once."""

from collections import deque
from typing import NamedTuple

from cachetools import TTLCache

from tabby_plugins.code_completion.cursor import Cursor

_SECONDS_KEPT = 60
_MAX_SCOPES = 1024
_FOR_EACH_SCOPE = 8
_COMPARED = 4000  # characters on each side of the cursor


class _Suggested(NamedTuple):
    settings: bytes  # all else in a request that could change its suggestion
    place: int  # the length of the prefix
    before: str
    after: str
    text: str


class RecentSuggestions:
    """The suggestions of each cache scope. It is used on the event loop."""

    def __init__(self) -> None:
        self._by_scope: TTLCache[str, deque[_Suggested]] = TTLCache(_MAX_SCOPES, _SECONDS_KEPT)

    def add(self, scope: str, settings: bytes, cursor: Cursor, text: str) -> None:
        latest = self._by_scope[scope] = self._by_scope.get(scope, deque(maxlen=_FOR_EACH_SCOPE))  # renews its time
        before, after = cursor.prefix[-_COMPARED:], cursor.suffix[:_COMPARED]
        latest.appendleft(_Suggested(settings, len(cursor.prefix), before, after, text))

    def rest(self, scope: str, settings: bytes, cursor: Cursor) -> str:
        """Return what is left of a suggestion whose start has been typed since, or "" if there is none."""
        for old in self._by_scope.get(scope, ()):
            before = cursor.prefix[max(0, old.place - _COMPARED) : old.place]
            after = cursor.suffix[:_COMPARED]
            if (old.settings, old.before, old.after) != (settings, before, after):
                continue
            typed = cursor.prefix[old.place :]
            untyped = old.text[len(typed) :]
            if typed and old.text.startswith(typed) and untyped.strip():
                return untyped
        return ""


class KnownText:
    """A `Trimmer` that answers with a known text as soon as the model has begun.

    The request still goes to the model, so that filters and limits apply, and the cache keeps up with the typing.
    """

    def __init__(self, text: str) -> None:
        self.has_ended = False
        self._text = text

    def feed(self, _text: str) -> str:
        self.has_ended = True
        return self._text

    def finish(self, *, cut_off: bool) -> str:
        return self._text
