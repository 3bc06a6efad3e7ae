"""Finds the client's stop strings in an answer as it streams.

The strings form an Aho-Corasick automaton, so the cost of a character does not depend on how many there are.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tabby_core.api import CallStart, Content, Event


class _Prefix:
    """The beginning of one or more stop strings."""

    __slots__ = ("fallback", "length", "longer", "stop")

    def __init__(self, length: int) -> None:
        self.length = length
        self.longer: dict[str, _Prefix] = {}
        self.fallback = self  # the longest shorter prefix with which this one ends
        self.stop: str | None = None  # the longest stop string with which this prefix ends

    def after(self, letter: str) -> "_Prefix":
        """Return the longest prefix with which the text ends once this letter is added."""
        prefix = self
        while prefix.length and letter not in prefix.longer:
            prefix = prefix.fallback
        return prefix.longer.get(letter, prefix)


class StopStrings:
    """The stop strings of one request. A worker thread makes it, and the request's scanners then only read it."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.texts = tuple(stops)
        self.empty_prefix = root = _Prefix(0)
        for stop in stops:
            prefix = root
            for letter in stop:
                if letter not in prefix.longer:
                    prefix.longer[letter] = _Prefix(prefix.length + 1)
                prefix = prefix.longer[letter]
            prefix.stop = stop
        self.first_letters = frozenset(root.longer)
        # Set the fallbacks breadth first, because each is found from those of shorter prefixes.
        waiting = deque([root])
        while waiting:
            prefix = waiting.popleft()
            for letter, longer in prefix.longer.items():
                longer.fallback = prefix.fallback.after(letter) if prefix.length else root
                longer.stop = longer.stop or longer.fallback.stop
                waiting.append(longer)


class StopScanner:
    """Follows one answer on the event loop, and holds back text only while it may be the start of a stop string."""

    def __init__(self, stops: StopStrings) -> None:
        self.found: str | None = None
        self._stops = stops
        self._prefix = stops.empty_prefix
        self._held = ""

    def apply(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pass on the events up to a stop string. Stop strings apply to the answer, and not to reasoning or calls."""
        for event in events:
            if type(event) is CallStart and self._held:
                yield Content(self.flush())
            if type(event) is not Content:
                yield event
            elif text := self.feed(event.text):
                yield Content(text)
            if self.found is not None:
                return

    def feed(self, text: str) -> str:
        """Return the text that may go out. The stop string that is complete first wins, however the text is cut."""
        if not self._held and self._stops.first_letters.isdisjoint(text):
            return text
        whole = self._held + text
        prefix = self._prefix
        for end, letter in enumerate(text, len(self._held) + 1):
            prefix = prefix.after(letter)
            if prefix.stop:
                self.found = prefix.stop
                self.flush()
                return whole[: end - len(prefix.stop)]
        held_from = len(whole) - prefix.length
        self._prefix = prefix
        self._held = whole[held_from:]
        return whole[:held_from]

    def flush(self) -> str:
        """Return the text that is held back, and start afresh."""
        held, self._held = self._held, ""
        self._prefix = self._stops.empty_prefix
        return held
