"""Parses a model's reply as it streams, into events for reasoning, content and tool calls.

The parser takes linear time, gives the same result wherever the chunks are cut, and raises on no text. The work is done
by readers, which are generators that wait for more text (see `cursor.py`):
- `MessageReader` reads the headers, in a format whose reply is a series of messages.
- `ProseReader` reads reasoning and content, and looks for the start of a call.
- `CallReader` reads calls, with one further reader for each way of writing arguments.

The readers report to an `EventBuilder`. Most chunks contain no marker, and go to it without resuming the readers.
"""

from collections.abc import Iterator

from msgspec import structs

from tabby_core.api import Event, Splitter, ToolFormat
from tabby_core.syntax.ids import IdIssuer
from tabby_core.syntax.parser.call_state import TentativeCall
from tabby_core.syntax.parser.cursor import Cursor, Reading
from tabby_core.syntax.parser.event_builder import EventBuilder, Mismatch, ParseOptions
from tabby_core.syntax.parser.messages import MessageReader
from tabby_core.syntax.parser.prose import ProseReader
from tabby_core.syntax.tags import Unsplit

__all__ = ["ParseOptions", "Parser"]


class Parser:
    """Parses one reply, on one thread at a time. Call `feed` with each chunk and then `finish`, for the new events."""

    def __init__(
        self,
        format_: ToolFormat | None,
        options: ParseOptions | None = None,
        splitter: Splitter | None = None,
        ids: IdIssuer | None = None,
    ) -> None:
        options = options or ParseOptions()
        self.stopped = False  # an end marker was read, and all further text is ignored
        self._tracing = options.trace
        if format_ and format_.parser:
            # A custom parser's events do not say which text they came from, so they cannot be traced.
            options = structs.replace(options, trace=False)
        self._cursor = Cursor()
        self._cursor.text_spans = [] if options.trace else None
        self._builder = EventBuilder(options, splitter or Unsplit(), ids or IdIssuer(format_.ids if format_ else None))
        self._prose = ProseReader(self._cursor, self._builder, format_, options)
        self._messages = self._custom = None
        if format_ and format_.parser and options.reads_calls:
            self._custom = format_.parser(options.tools or ())
        elif format_ and format_.messages:
            self._messages = MessageReader(self._cursor, self._builder, self._prose, format_, format_.messages)
        self._reader = self._read()
        next(self._reader)  # runs the readers up to their first wait for text

    def feed(self, text: str) -> list[Event]:
        """Parse a chunk, and return the new events."""
        builder = self._builder
        if self._tracing:
            builder.untraced += text
        awaited_markers = self._cursor.awaited
        if awaited_markers is not None and text and awaited_markers.find(text) is None:
            self._cursor.sink(text)  # the shortcut past the readers, for a chunk without a marker
        elif not self.stopped:
            self._cursor.append(text)
            next(self._reader, None)
        # A trace labels a call's text as it comes, once that text is sure not to be read again.
        if self._tracing and builder.in_call and not self._cursor.may_rewind:
            builder.trace_up_to(self._cursor.remaining, "call")
        return builder.take()

    def pieces(self, text: str) -> Iterator[str]:
        """Split text for a caller that inspects the parser after each step. Feed each piece before taking the next."""
        start = 0
        while start < len(text):
            end = start
            if awaited := self._cursor.awaited:
                marker = awaited.find(text, start)
                end = marker.start() if marker else len(text)
            end = max(end, start + 1)  # text in which a marker may begin comes one character at a time
            yield text[start:end]
            start = end

    def prime(self, text: str) -> list[Event]:
        """Read the start of the reply that is already in the prompt. Return the events of its calls, but no text."""
        if self._tracing:
            self._builder.untraced += text
        self._cursor.append(text)
        next(self._reader, None)
        # Text that the readers have not yet decided on is dropped later, unless it is part of a call or a header.
        in_call_or_header = self.in_call or self.header is not None
        self._builder.forget_text(and_next=0 if in_call_or_header else self._cursor.undecided)
        return self._builder.take()

    def finish(self, *, cut_off: bool = False) -> list[Event]:
        """End the reply, and return the last events. Set `cut_off` if the model did not stop by itself."""
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        next(self._reader, None)
        self._builder.finish()
        self._builder.trace_up_to(0, "markup")
        return self._builder.take()

    @property
    def in_reasoning(self) -> bool:
        return self._builder.splitter.in_reasoning and not self._builder.in_call

    @property
    def reasoning_is_open(self) -> bool:
        """Like `in_reasoning`, but also true in a call that stands inside the reasoning."""
        return self._builder.splitter.in_reasoning

    @property
    def in_call(self) -> bool:
        return self._builder.in_call

    @property
    def is_idle(self) -> bool:
        """Whether the parser is in plain text and holds nothing back, so that a new parser could take its place."""
        in_plain_text = self._cursor.awaited is not None and not self._builder.in_call
        return in_plain_text and not (self._builder.held_by_splitter > 0 or self._prose.awaits_answer)

    @property
    def calls(self) -> int:
        return self._builder.calls

    @property
    def mismatches(self) -> list[Mismatch]:
        """Where and why the text of calls has left the format. It stays empty without `ParseOptions.trace`."""
        return self._builder.mismatches

    @property
    def text_spans(self) -> list[tuple[int, int]]:
        """The start and end of each stretch read as text, counted back from the end. Feed the output in one piece."""
        return self._cursor.text_spans or []

    @property
    def tentative_call(self) -> TentativeCall | None:
        """The opening of the current block of calls, or None once its first call has ended."""
        return self._prose.calls.tentative_call if self._prose.calls else None

    @property
    def header(self) -> str | None:
        """The text so far of the message header that is being read, or None outside a header."""
        return self._messages.header if self._messages else None

    @property
    def unread(self) -> str:
        return self._cursor.unread

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._custom is None:
            end_marker = yield from (self._messages or self._prose).read()
            self.stopped = bool(end_marker)
            return
        while not cursor.ended:
            yield
            text = cursor.unread
            cursor.position = len(cursor.text)
            self._builder.trace_up_to(0, "markup")  # a trace can only show this text without a better label
            events = self._custom.finish(cursor.cut_off) if cursor.ended else self._custom.feed(text)
            for event in events:
                self._builder.add_event(event)
