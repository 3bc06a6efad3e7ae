"""Holds what the readers of one call share: its name and id so far, and whether it has been reported."""

from collections.abc import Iterable
from dataclasses import dataclass

from tabby_core.api.vocabulary import Part
from tabby_core.syntax.literals import markers_in
from tabby_core.syntax.parser.cursor import Cursor, Reading
from tabby_core.syntax.parser.errors import BrokenSyntaxError
from tabby_core.syntax.parser.event_builder import EventBuilder
from tabby_core.syntax.parser.quotes import CallEnding, QuoteJudge


@dataclass(eq=False)
class TentativeCall:
    """Text that may turn out to open a call, as far as it has been read. A call's grammar is first fed this text."""

    text: str = ""  # the opening so far, without the whitespace around its markers
    markers: int = 0  # how many of the format's markers that text contains
    name: str = ""


class CallState:
    """The call that is being read."""

    def __init__(self, cursor: Cursor, builder: EventBuilder, ending: CallEnding) -> None:
        self.name = self.id = ""
        self.tentative_call: TentativeCall | None = None
        self.needs_declared_name = False  # set where no marker opens the call, so only a declared name proves it
        self.judge = QuoteJudge(ending)  # finds the unescaped quotes in the present call's strings
        self._cursor = cursor
        self._builder = builder

    def note(self, text: str, *, is_marker: bool = True) -> None:
        """Add text to the tentative call. A marker is evidence that the model meant to write a call."""
        if self.tentative_call and not self._builder.in_call:
            self.tentative_call.text += text
            self.tentative_call.markers += is_marker

    def set_name(self, name: str) -> None:
        if self.needs_declared_name and not self._builder.declares(name):
            raise BrokenSyntaxError(f"the request has no tool named {name}")
        self.name = name
        if self.tentative_call:
            self.tentative_call.name = name

    def commit(self) -> None:
        """Report the start of the call, unless that is done. From here on, the text cannot become content again."""
        if self._builder.in_call:
            return
        if not self._builder.accepts(self.name):
            raise BrokenSyntaxError(f"the request does not allow a call to {self.name}")
        self._cursor.release()
        self._builder.start_call(self.name, self.id)

    def quote_follows(self) -> Reading[bool]:
        """Return whether a double quote comes next, after optional whitespace and a comma. Consume nothing."""
        with self._cursor.peeking():
            yield from self._cursor.take_after_space(",")
            return bool((yield from self._cursor.take_after_space('"')))

    def take_closers(self, parts: Iterable[Part]) -> Reading[bool]:
        """Consume those of the closing markers that are present, and return whether any was."""
        cursor = self._cursor
        took_any = False
        for marker in markers_in(parts):
            if (yield from cursor.take_after_space(marker)):
                took_any = True
            # If the token limit cut the reply in the middle of a closer, that half must not show as content.
            if cursor.is_cut_within(marker):
                cursor.position = len(cursor.text)
        return took_any
