"""Reads the text outside tool calls, and finds where calls begin.

A marker may open a call, or be markup and so be dropped, or be only mentioned by the model and so stay text.
"""

from string import ascii_letters

from tabby_core.api import ToolFormat
from tabby_core.syntax.literals import dropped_markers, lead_marker, markers_in, wrapper_of
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.calls import CallReader
from tabby_core.syntax.parser.cursor import Cursor, Reading
from tabby_core.syntax.parser.event_builder import EventBuilder, ParseOptions


class ProseReader:
    """Passes text to the `EventBuilder`, drops markup, and has a `CallReader` try wherever a call may begin."""

    def __init__(
        self, cursor: Cursor, builder: EventBuilder, format_: ToolFormat | None, options: ParseOptions
    ) -> None:
        self._cursor = cursor
        self._builder = builder
        self._options = options
        self.calls = None
        self._wrapper_closer = ""  # the last of the markers around a block of calls, such as </tool_call>
        self._lead = ""  # a marker after which calls may come anywhere, in a format with `at_start`
        self._openers: list[str] = []
        self._at_start = bool(format_ and format_.at_start)  # calls need no marker, so count only as the answer begins
        self._markup = dropped_markers(format_) if format_ else []
        # An answer's opener may be plain words and not a tag in brackets. Such an opener is markup only where the
        # answer begins, because the same words may occur in the answer.
        opener = format_.answer[0] if format_ and format_.answer else ""
        self._plain_opener = "" if opener.strip().endswith((">", "]")) else opener
        if self._plain_opener:
            self._markup.remove(opener.strip())
        # A reasoning tag may begin with one of the other markers. It is then searched for too, so that the splitter
        # receives it whole.
        self._reasoning_tags: list[str] = []
        if format_ and (self._at_start or self._markup):
            self._reasoning_tags = markers_in(format_.reasoning or ())
        if format_ and not format_.parser and options.reads_calls:
            self.calls = CallReader(cursor, builder, format_, options)
            self._openers = list(self.calls.openers)
            if self.calls.begins_with_name:  # if the tools are unknown, any letter may begin a name
                self._openers += ascii_letters if options.tools is None else [tool.name for tool in options.tools]
            self._lead = lead_marker(format_)
            wrapper_closers = markers_in(wrapper_of(format_).close)
            if wrapper_closers and len(wrapper_closers[-1]) > 1:  # a lone bracket is too common in prose
                self._wrapper_closer = wrapper_closers[-1]

    @property
    def awaits_answer(self) -> bool:
        """Whether the next text would start the answer, in a format that reads that position in a special way."""
        builder = self._builder
        is_special = self._at_start or bool(self._plain_opener)
        return is_special and not (builder.answer_has_begun or builder.splitter.in_reasoning)

    def read(self, *endings: str) -> Reading[str]:
        """Read up to one of `endings` or an end marker. Return it unconsumed, or the empty string if the text ends."""
        cursor, builder, calls = self._cursor, self._builder, self.calls
        endings += self._options.end_markers
        hidden = self._options.hidden_markers  # markers that are removed from the text, wherever they stand
        while True:
            # If text has interrupted a block of calls, its wrapper's closer may still come, and is then markup.
            late_closer = self._wrapper_closer if calls and calls.wrapper_is_open else ""
            format_markers = [late_closer, self._lead, *self._markup]  # those that mean something at this point
            if not builder.answer_has_begun:
                format_markers.append(self._plain_opener)
            if not (builder.answer_has_begun and self._at_start):
                format_markers += self._openers
            stops = markers(*endings, *hidden, *format_markers, *self._reasoning_tags)
            marker = yield from cursor.until(stops, builder.add_prose)
            if marker in hidden and self._options.trace:
                self.keep(marker)  # a trace must show all that the model wrote
            elif marker in hidden:
                cursor.position += len(marker)
            elif not marker or marker in endings:
                return marker
            elif marker not in self._reasoning_tags:
                yield from self._read_marker(marker, late_closer)
            elif self._is_for_splitter(marker):
                self.keep(marker)
            else:  # a reasoning tag where no reasoning can be, which may still begin with one of the format's markers
                beginning = max(filter(marker.startswith, format_markers), key=len, default="")
                yield from self._read_marker(beginning or marker, late_closer)

    def _is_for_splitter(self, reasoning_tag: str) -> bool:
        is_opener = reasoning_tag == self._reasoning_tags[0]
        return self._builder.splitter.in_reasoning or (is_opener and not self._builder.answer_has_begun)

    def _read_marker(self, marker: str, late_closer: str) -> Reading[None]:
        """Consume the marker that comes next: as the start of a block of calls, as markup, or else as text."""
        cursor, calls = self._cursor, self.calls
        may_open = marker == self._lead or (marker in self._openers and (self.awaits_answer or not self._at_start))
        may_call = self._options.calls_in_reasoning or not self._builder.splitter.in_reasoning
        if calls and marker == late_closer:
            calls.wrapper_is_open = False
            self.skip(marker)
        elif marker == self._plain_opener and self.awaits_answer:
            self.skip(marker)
            self._builder.answer_was_opened = True
        elif calls and may_open and may_call and (yield from calls.block()):
            self._builder.trace_up_to(cursor.remaining, "call")
        elif marker in self._markup and (yield from self._is_markup(marker)):
            self.skip(marker)
        else:
            self.keep(marker)

    def _is_markup(self, marker: str) -> Reading[bool]:
        """Return whether the next marker is real markup. In reasoning or between texts, the model only mentions it."""
        cursor, builder = self._cursor, self._builder
        if builder.splitter.in_reasoning:
            return False
        if not (builder.answer_has_begun and builder.follows_text):
            return True
        others = [*self._markup, *self._reasoning_tags, self._lead, *self._options.end_markers]
        if not self._at_start:
            others += self._openers
        with cursor.peeking():
            cursor.position += len(marker)
            if (yield from cursor.take_after_space(*others)):
                return True
            return (yield from cursor.at_end()) or cursor.is_cut_within(*others)

    def keep(self, marker: str) -> None:
        """Consume the marker that comes next, and pass it on as ordinary text."""
        self._cursor.position += len(marker)
        self._builder.add_prose(marker)

    def skip(self, marker: str = "") -> None:
        """Consume the marker that comes next, and drop it as markup, along with any header that was just consumed."""
        self._cursor.position += len(marker)
        self._builder.flush()
        self._builder.trace_up_to(self._cursor.remaining, "markup")
