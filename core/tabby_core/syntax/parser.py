"""The parser of a model's reply: text in, events out.

It is incremental, linear in time and indifferent to where chunks are cut, and no text makes it raise. Most chunks hold
no marker, and pass the stack of readers by.
"""

from collections.abc import Iterator

from msgspec import structs

from tabby_core.api import Event, Splitter, ToolFormat
from tabby_core.syntax.call_state import TentativeCall
from tabby_core.syntax.cursor import Cursor, Reading
from tabby_core.syntax.event_builder import EventBuilder, ParseOptions
from tabby_core.syntax.ids import IdIssuer
from tabby_core.syntax.messages import MessageReader
from tabby_core.syntax.prose import ProseReader
from tabby_core.syntax.tags import Unsplit

__all__ = ["ParseOptions", "Parser"]


class Parser:
    def __init__(
        self,
        format_: ToolFormat | None,
        options: ParseOptions | None = None,
        splitter: Splitter | None = None,
        ids: IdIssuer | None = None,
    ) -> None:
        options = options or ParseOptions()
        self.stopped = False  # at an end marker, after which all text is ignored
        self._tracing = options.trace
        if format_ and format_.parser:
            options = structs.replace(options, trace=False)  # its events do not say which text they came from
        self._cursor = Cursor()
        self._builder = EventBuilder(options, splitter or Unsplit(), ids or IdIssuer(format_.ids if format_ else None))
        self._prose = ProseReader(self._cursor, self._builder, format_, options)
        self._messages = self._custom = None
        if format_ and format_.parser and (options.tools is None or options.tools):
            self._custom = format_.parser(options.tools or ())
        elif format_ and format_.messages:
            self._messages = MessageReader(self._cursor, self._builder, self._prose, format_, format_.messages)
        self._reader = self._read()
        next(self._reader)

    def feed(self, text: str) -> list[Event]:
        builder = self._builder
        if self._tracing:
            builder.untraced += text
        shortcut = self._cursor.shortcut
        if shortcut is not None and shortcut[0](text) is None and text:
            shortcut[1](text)
        elif not self.stopped:
            self._cursor.append(text)
            next(self._reader, None)
        if self._tracing and builder.in_call and not self._cursor.may_rewind:
            builder.trace_up_to(len(self._cursor.unread), "call")
        return builder.take()

    def pieces(self, text: str) -> Iterator[str]:
        """Cut text for a caller that must look at the parser after every step. Feed each piece before taking the next.

        A run of text in which no marker can begin is one piece, and all other text comes letter by letter.
        """
        start = 0
        while start < len(text):
            end = start
            if shortcut := self._cursor.shortcut:
                marker = shortcut[0](text, start)
                end = marker.start() if marker else len(text)
            end = max(end, start + 1)
            yield text[start:end]
            start = end

    def prime(self, text: str) -> list[Event]:
        """Read the start of the reply, which the prompt holds. Only the events of calls come out of it."""
        if self._tracing:
            self._builder.untraced += text
        self._cursor.append(text)
        next(self._reader, None)
        self._builder.forget_text(0 if self.in_call or self.header is not None else self._cursor.undecided)
        return self._builder.take()

    def finish(self, *, cut_off: bool = False) -> list[Event]:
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
    def in_plain_text(self) -> bool:
        """Whether it is reading reasoning or content, and nothing that it has read may yet become a call."""
        return self._cursor.shortcut is not None and not self._builder.in_call

    @property
    def is_idle(self) -> bool:
        """Whether it is in plain text and holds none of it back, so that a new parser could take its place."""
        return self.in_plain_text and not (self._builder.splitter_holds_text or self._prose.awaits_answer)

    @property
    def has_answer(self) -> bool:
        """Whether any content or call has begun."""
        return self._builder.answer_has_begun

    @property
    def calls(self) -> int:
        """How many have begun."""
        return self._builder.calls

    @property
    def tentative_call(self) -> TentativeCall | None:
        """The opening of a block of calls, from its first marker to the end of its first call."""
        return self._prose.calls.tentative_call if self._prose.calls else None

    @property
    def header(self) -> str | None:
        """The header that is being read, in a reply of messages."""
        return self._messages.header if self._messages else None

    @property
    def unread(self) -> str:
        return self._cursor.unread

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._custom is None:
            self.stopped = bool((yield from (self._messages or self._prose).read()))
            return
        while not cursor.ended:
            yield
            text, cursor.position = cursor.unread, len(cursor.text)
            self._builder.trace_up_to(0, "markup")
            for event in self._custom.finish(cursor.cut_off) if cursor.ended else self._custom.feed(text):
                self._builder.add_event(event)
