"""Reads a reply that is a series of `Messages`, as in the Harmony format."""

import re

from tabby_core.api import Messages, Name, ToolFormat
from tabby_core.syntax.literals import TOOL_NAME, first_marker
from tabby_core.syntax.parser.cursor import Cursor, Reading
from tabby_core.syntax.parser.event_builder import EventBuilder
from tabby_core.syntax.parser.prose import ProseReader
from tabby_core.syntax.tags import Unsplit
from tabby_core.syntax.writer import write_opening

MAX_HEADER = 512

_FIRST_WORD = re.compile(r"<[^>]*>|[^\s=]*=?")  # a header's first tag or word, such as <|channel|> or to=


class MessageReader:
    """Reads one reply in a format that has `Messages`."""

    def __init__(
        self, cursor: Cursor, builder: EventBuilder, prose: ProseReader, format_: ToolFormat, words: Messages
    ) -> None:
        self._cursor = cursor
        self._builder = builder
        self._prose = prose
        self._words = words
        self._names_tools = format_.named_by_header
        # No letter of a name may follow, so that `to=self` does not match a call `to=self_test`.
        self._reasoning = re.compile(re.escape(words.reasoning.strip()) + r"(?![\w.-])")
        self._splitter = Unsplit()  # it labels all text with the kind that `read` sets for each message
        builder.splitter = self._splitter
        prefix = next((part.prefix for part in words.calls[0] if isinstance(part, Name)), "")
        # This captures the tool's name in `to=functions.get_tide`, with or without the prefix.
        self._recipient = re.compile(rf"{re.escape(words.recipient)}\s*(?:{re.escape(prefix)})?({TOOL_NAME.pattern})")
        headers = (words.reasoning, words.content, words.preamble, *map(first_marker, words.calls))
        first_words = (_FIRST_WORD.findall(header.strip())[0] for header in headers)
        self._beginnings = (words.start, words.body, words.recipient, *first_words)  # with which a header can begin
        # These headers end the reasoning even if the model leaves out the end and start markers before them.
        self._unannounced = tuple(header.strip() + words.body for header in (words.content, words.preamble))
        if format_.named_by_header:
            self._unannounced += (write_opening(format_, tool=None, past_calls=0).strip(),)
        self.header: str | None = None  # the text of the header so far, or None outside a header

    def read(self) -> Reading[str]:
        """Read the whole reply. Return the end marker that stopped it, or the empty string if the text ended."""
        while True:
            header = yield from self._header()
            recipient = self._recipient.search(header or "")
            tool_name = recipient[1] if recipient and self._names_tools else ""
            is_reasoning = not tool_name and self._reasoning.search(header or "") is not None
            self._splitter.in_reasoning = is_reasoning
            self._splitter.kind = "reasoning" if is_reasoning else "content"
            if self._prose.calls and tool_name and self._builder.accepts(tool_name):
                yield from self._prose.calls.call_to(tool_name)
                self._builder.trace_up_to(self._cursor.remaining, "call")
            if header is None and (yield from self._cursor.peek(self._words.start)):
                self._prose.keep(self._words.start)  # no header follows the start marker, so it is ordinary text
            end_marker = yield from self._body()
            if end_marker is not None:
                return end_marker
            self._splitter.in_reasoning = False

    def _header(self) -> Reading[str | None]:
        """Consume a header and the marker after it, and return the header.

        If there is no header, consume nothing and return None. The message then counts as content. If the reply ends
        before a header or is cut off within one, drop what there is of it and return the empty string.
        """
        cursor, words = self._cursor, self._words
        cursor.mark()
        self.header = ""
        yield from cursor.whitespace()
        if (yield from cursor.peek(*self._beginnings)):
            yield from cursor.take(words.start)
            while len(self.header) < MAX_HEADER and not (yield from cursor.peek(words.body)):
                if not (letter := (yield from cursor.peek_letter())):
                    break
                self.header += letter
                cursor.position += 1
        if cursor.is_cut_within(*self._beginnings):
            cursor.position = len(cursor.text)
        header, self.header = self.header, None
        ran_out = cursor.ended and not cursor.unread and (cursor.cut_off or not header)
        if ran_out or (yield from cursor.take(words.body)):
            cursor.release()
            self._prose.skip()
            if ran_out and header:
                self._builder.add_mismatch("its message is dropped", 0, "header")
            return "" if ran_out else header
        cursor.rewind()
        if header:
            self._builder.add_mismatch(f"expected {words.body} after it", cursor.remaining, "header")
        return None

    def _body(self) -> Reading[str | None]:
        """Read a message's text. Return None if another message follows, or else what `read` should return."""
        words = self._words
        unannounced = self._unannounced if self._splitter.in_reasoning else ()
        endings = (words.end, words.start, *unannounced)
        while (marker := (yield from self._prose.read(*endings))) in endings:
            # The next message's header has come without an end marker. It stays unread for `_header`.
            if marker in unannounced:
                return None
            if (yield from self._ends_message(marker)):
                self._prose.skip(marker if marker == words.end else "")  # a start marker is left to `_header`
                return None
            self._prose.keep(marker)
        return marker

    def _ends_message(self, marker: str) -> Reading[bool]:
        """Return whether the marker that comes next is real: an answer, a header or the end of the text follows it."""
        cursor = self._cursor
        with cursor.peeking():
            cursor.position += len(marker)
            letter = yield from cursor.peek_letter()
            yield from cursor.whitespace()
            # An answer without a header may follow the reasoning. A space or punctuation shows a mere mention.
            if marker == self._words.end and self._splitter.in_reasoning and (letter.isalnum() or letter == "\n"):
                return True
            if (yield from cursor.peek(*self._beginnings)):
                return True
            return (yield from cursor.at_end()) or cursor.is_cut_within(*self._beginnings)
