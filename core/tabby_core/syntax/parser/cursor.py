"""Lets the parser read text that arrives in chunks as if it were all there.

Each reader is a generator that yields when it needs more text, and is resumed when the next chunk arrives. So
`x = yield from f()` reads as `x = f()` in an ordinary recursive-descent parser, which cannot tell where the chunks were
cut. Consumed text is dropped unless a rewind is still possible, which keeps the cost linear in the length of the reply.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tabby_core.syntax.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]  # a reader, which yields to wait for text and finally returns a T
Sink = Callable[[str], object]  # a function that receives text piece by piece

_LOOK_AHEAD_STEP = 256
_WHITESPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    """A position in text that is still arriving. It has only one mark to rewind to, so marks do not nest."""

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.position = 0
        self.ended = ended  # no more text will arrive
        self.cut_off = False  # the text was ended from outside, such as by the token limit
        # While `until` waits for a marker, these are its markers and its sink. `Parser.feed` can then take a shortcut,
        # and pass a chunk that has no marker straight to the sink, without resuming the readers.
        self.awaited: Markers | None = None
        self.sink: Sink = discard
        # While tracing: the start and end of each span that was not read as markup, counted back from `text`'s end.
        self.text_spans: list[tuple[int, int]] | None = None
        self._mark: int | None = None
        self._marked: list[str] = []  # the text since the mark that `append` has dropped from `text`
        self._set_aside = 0  # how many unread characters `look_ahead` has taken out of `text`

    @property
    def unread(self) -> str:
        return self.text[self.position :]

    @property
    def remaining(self) -> int:
        return len(self.text) - self.position

    @property
    def may_rewind(self) -> bool:
        return self._mark is not None or self._set_aside > 0

    @property
    def undecided(self) -> int:
        """The number of characters that are unread, or that would be read again after a rewind."""
        start = self.position if self._mark is None else self._mark
        return sum(map(len, self._marked)) + self._set_aside + len(self.text) - start

    def append(self, text: str) -> None:
        """Add a chunk, and drop the consumed text. The part of it that a rewind would need moves to `_marked`."""
        if self._mark is not None:
            self._marked.append(self.text[self._mark : self.position])
            self._mark = 0
        self.text = self.text[self.position :] + text
        self.position = 0

    def mark(self) -> None:
        self._mark, self._marked = self.position, []

    def release(self) -> None:
        self._mark, self._marked = None, []

    def rewind(self) -> None:
        assert self._mark is not None
        if self._marked:
            self.text = "".join(self._marked) + self.text
        self.position = self._mark
        self.release()

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """Undo whatever the block consumes. This uses the mark, and is slower than `mark` and `rewind`."""
        self.mark()
        yield
        self.rewind()

    def look_ahead(self, read: Callable[["Cursor"], Reading[T]]) -> Reading[T]:
        """Run a reader on the coming text with a separate cursor, and return its result. Consume nothing."""
        ahead = Cursor()
        passed = 0  # how many unread characters of `text` have been given to `ahead`
        reading = read(ahead)
        waiting: list[str] = []  # unread text, kept aside so that each new chunk is not appended to all of it
        while True:
            # The reader gets the text in pieces, as it seldom needs more than a few characters of a long chunk.
            start = self.position + passed
            piece = self.text[start : start + _LOOK_AHEAD_STEP]
            passed += len(piece)
            ahead.append(piece)
            has_all = self.position + passed == len(self.text)
            ahead.ended = self.ended and has_all
            ahead.cut_off = self.cut_off and has_all
            try:
                next(reading)
            except StopIteration as stop:
                if waiting:  # put back the text that was kept aside
                    self.text = self.text[: self.position] + "".join(waiting) + self.unread
                    self._set_aside = 0
                result: T = stop.value
                return result
            if has_all:  # the reader needs text that has not arrived yet
                waiting.append(self.unread)
                self.text = self.text[: self.position]
                passed = 0
                self._set_aside += len(waiting[-1])
                yield

    def at_end(self) -> Reading[bool]:
        while self.position == len(self.text) and not self.ended:
            yield
        return self.position == len(self.text)

    def peek_letter(self) -> Reading[str]:
        """Return the next character, or the empty string if the text ends. Consume nothing."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def peek(self, *literals: str) -> Reading[str]:
        """Return the first of these strings that comes next, or the empty string. Consume nothing."""
        for literal in filter(None, literals):
            while not self.text.startswith(literal, self.position):
                if self.ended or not self.ends_within(literal):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
        """Like `peek`, but consume the string that is found."""
        literal = yield from self.peek(*literals)
        self.position += len(literal)
        return literal

    def take_after_space(self, *literals: str) -> Reading[str]:
        yield from self.whitespace()
        return (yield from self.take(*literals))

    def take_as_text(self, marker: str) -> None:
        """Consume the marker that comes next, which has turned out to be part of a value."""
        if self.text_spans is not None:
            self.text_spans.append((self.remaining, self.remaining - len(marker)))
        self.position += len(marker)

    def ends_within(self, literal: str) -> bool:
        """Return whether the unread text is a proper prefix of `literal`."""
        return len(self.text) - self.position < len(literal) and literal.startswith(self.text[self.position :])

    def is_cut_within(self, *literals: str) -> bool:
        """Return whether the text was cut off before it could complete one of these strings."""
        return self.cut_off and any(map(self.ends_within, literals))

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Consume and return the longest match of the pattern.

        The pattern must also match every prefix of its matches, because a chunk may end anywhere. Its length must be
        bounded, because the match is tried again for each chunk.
        """
        while True:
            match = pattern.match(self.text, self.position)
            end = match.end() if match else self.position
            if end < len(self.text) or self.ended:
                taken = self.text[self.position : end]
                self.position = end
                return taken
            yield

    def whitespace(self) -> Reading[str]:
        parts = []
        while True:
            match = _WHITESPACE.match(self.text, self.position)
            assert match
            parts.append(match.group())
            self.position = match.end()
            if self.position < len(self.text) or self.ended:
                return "".join(parts)
            yield

    def until(self, stops: Markers, sink: Sink) -> Reading[str]:
        """Pass text to the sink up to a marker. Return that marker unconsumed, or the empty string if the text ends."""
        # Text that takes the shortcut never enters the cursor, so a rewind could not return to it.
        awaited = stops if self._mark is None else None
        while True:
            text = self.text
            match = (stops.find_whole if self.ended else stops.find)(text, self.position)
            end = match.start() if match else len(text)
            if end > self.position:
                sink(text[self.position : end])
                if self.text_spans is not None:
                    self.text_spans.append((len(text) - self.position, len(text) - end))
                self.position = end
            if self.ended:
                return match.group() if match else ""
            if match is None:
                self.awaited, self.sink = awaited, sink
            elif match.end() < len(text) or match.group() not in stops.beginnings:
                return match.group()  # it is complete, and the next chunk cannot make a longer marker of it
            yield
            self.awaited = None


def discard(text: str) -> None:
    """The `Sink` for text that is not wanted."""
