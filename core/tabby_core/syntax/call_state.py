"""What the readers of a call share: its name and id so far, and whether it is committed."""

from collections.abc import Iterable

from tabby_core.api.vocabulary import Part
from tabby_core.syntax.cursor import Cursor, Reading
from tabby_core.syntax.event_builder import EventBuilder
from tabby_core.syntax.literals import markers_in
from tabby_core.syntax.values import BrokenSyntaxError


class TentativeCall:
    """How far the opening of a block has come. A grammar takes over from here."""

    def __init__(self) -> None:
        self.text = ""  # what was read, without layout
        self.markers = 0  # how many literals of it
        self.name = ""


class CallState:
    def __init__(self, cursor: Cursor, builder: EventBuilder) -> None:
        self.name = self.id = ""
        self.tentative_call: TentativeCall | None = None
        self.needs_declared_name = False  # nothing but its name shows that the text is a call
        self._cursor = cursor
        self._builder = builder

    def note(self, text: str, *, counts: bool = True) -> None:
        if self.tentative_call and not self._builder.in_call:
            self.tentative_call.text += text
            self.tentative_call.markers += counts

    def set_name(self, name: str) -> None:
        if self.needs_declared_name and not self._builder.declares(name):
            raise BrokenSyntaxError
        self.name = name
        if self.tentative_call:
            self.tentative_call.name = name

    def commit(self) -> None:
        if self._builder.in_call:
            return
        if not self._builder.accepts(self.name):
            raise BrokenSyntaxError
        self._cursor.release()
        self._builder.start_call(self.name, self.id)

    def more_follows(self, *beginnings: str) -> Reading[bool]:
        """Whether one of these comes next, after any comma."""
        cursor = self._cursor
        cursor.mark()
        yield from cursor.whitespace()
        yield from cursor.take(",")
        yield from cursor.whitespace()
        found = yield from cursor.peek(*beginnings)
        cursor.rewind()
        return bool(found)

    def take_closers(self, parts: Iterable[Part]) -> Reading[bool]:
        """Take those closing literals that are there, and say whether any was."""
        cursor, found = self._cursor, False
        for marker in markers_in(parts):
            yield from cursor.whitespace()
            found |= bool((yield from cursor.take(marker)))
            if cursor.cut_off and cursor.ends_within(marker):
                cursor.position = len(cursor.text)
        return found
