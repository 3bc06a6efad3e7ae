"""Reads a block of tool calls, which is one wrapper or one unwrapped call, and reports each to the `EventBuilder`.

After an opener such as `<tool_call>`, the text is only a tentative call, and is held back. If a tool's name follows,
and then the start of its arguments or the call's closer, the call is committed: its start is reported. A mismatch
before that point rewinds the cursor, and the opener becomes ordinary text. A mismatch after it ends the call as broken.

The brace that closes the JSON arguments is written last of all, so the arguments of a broken call are never valid JSON.
"""

import re
from collections.abc import Iterable
from functools import partial

from tabby_core.api import Elements, Envelope, Id, Index, Keywords, Maybe, Name, Object, Parameters, ToolFormat
from tabby_core.api.vocabulary import Part
from tabby_core.syntax.literals import (
    CALL_NUMBER,
    FENCES,
    arguments_opener,
    closers,
    lead_marker,
    markers_in,
    name_comes_first,
    name_pattern,
    wrapper_of,
)
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.call_state import CallState, TentativeCall
from tabby_core.syntax.parser.cursor import Cursor, Reading, Sink, discard
from tabby_core.syntax.parser.earlier_values import EarlierValues
from tabby_core.syntax.parser.elements import ElementReader
from tabby_core.syntax.parser.envelope import EnvelopeReader
from tabby_core.syntax.parser.errors import AmbiguousTextError, BrokenSyntaxError
from tabby_core.syntax.parser.event_builder import EventBuilder, ParseOptions, Subject
from tabby_core.syntax.parser.parameters import ParameterReader
from tabby_core.syntax.parser.quotes import CallEnding, QuoteJudge
from tabby_core.syntax.parser.raw_value import RawValue
from tabby_core.syntax.parser.values import ValueReader
from tabby_core.syntax.schema.types import ParameterTypes

_ID = re.compile(r"[\w-]{1,64}")
_RUNS_ON = "'\"/\\.;:|&)"  # one of these right after a call's ")" shows that the bracket stood inside a string
_KEY = re.compile(r'"|[\w.$ -]{1,64}')  # the start of a key: its opening quote, or a name without quotes


class CallReader:
    """Reads the calls of one reply. `openers` lists the strings with which a block can begin."""

    def __init__(self, cursor: Cursor, builder: EventBuilder, format_: ToolFormat, options: ParseOptions) -> None:
        self._cursor = cursor
        self._builder = builder
        self._format = format_
        self._recover = recover = options.recover
        self._call_closer, _ = closers(format_)  # it may be empty
        self._name_pattern = name_pattern(format_)
        self._wrapper_opener = markers_in(wrapper_of(format_).open)
        # A call that is named in a message's header is found by that header, and read with `call_to`.
        call_opener = [] if format_.named_by_header else markers_in(format_.call.head[:1])
        self.openers = self._wrapper_opener[:1]
        if recover or not format_.wrapper:
            self.openers += call_opener
        self.begins_with_name = format_.at_start and not self.openers and name_comes_first(format_.call)
        # A call that is only a JSON object may begin at its brace, and with `recover` at a Markdown fence too.
        if format_.at_start and isinstance(format_.call.body, Envelope) and not markers_in(format_.call.head):
            if recover:
                self.openers += [*self._wrapper_opener[1:], "{", FENCES[1]]
            elif not (self.openers or self.begins_with_name):
                self.openers.append("{")
        self.wrapper_is_open = False
        self._ending = CallEnding(format_, self.openers, options)
        self._state = CallState(cursor, builder, self._ending)
        self._envelope = EnvelopeReader(cursor, builder, self._state, recover=recover)

    @property
    def tentative_call(self) -> TentativeCall | None:
        return self._state.tentative_call

    def block(self) -> Reading[bool]:
        """Read a block that begins at one of `openers`. If no call is there, consume nothing and return False."""
        tentative_call = self._state.tentative_call = TentativeCall()
        self._cursor.mark()
        format_ = self._format
        is_fenced = False
        self._state.needs_declared_name = format_.at_start
        try:
            if format_.at_start:
                yield from self._cursor.take(lead_marker(format_))
                is_fenced = self._recover and bool((yield from self._cursor.take(*FENCES)))
            yield from self._open_wrapper()
            may_go_on = yield from self._call()
        except BrokenSyntaxError as error:
            if tentative_call.name or tentative_call.markers:  # a bracket alone is common in prose
                # A model that writes one marker and no name in its reasoning may only be talking about calls.
                is_lone_marker = not tentative_call.name and tentative_call.markers == 1
                self._report(error, "mention" if is_lone_marker and self._builder.splitter.in_reasoning else "call")
            self._cursor.rewind()
            return False
        finally:
            self._state.tentative_call = None
        # Later calls in a wrapper need no proof that they are calls. With `at_start`, more calls may follow even
        # without a wrapper, and only a declared name then tells them from prose.
        self._state.needs_declared_name = format_.at_start and format_.wrapper is None
        self.wrapper_is_open = format_.wrapper is not None or format_.at_start
        while may_go_on and self.wrapper_is_open:
            may_go_on = yield from self._next_in_wrapper()
        if is_fenced:
            yield from self._state.take_closers(FENCES[1:])
        return True

    def call_to(self, name: str) -> Reading[None]:
        """Read a call to the tool `name`, for a format that names the tool in a message's header."""
        self._state.name, self._state.id = name, ""
        self._state.commit()
        yield from self._call()

    def _open_wrapper(self) -> Reading[None]:
        """Read the markers that open a wrapper, such as <|tool|> and [. A grammar will read even the missing ones."""
        for index, marker in enumerate(self._wrapper_opener):
            present = yield from self._cursor.take_after_space(marker)
            if not (present or self._recover):
                raise BrokenSyntaxError(f"expected {marker}")
            self._state.note(marker, is_marker=len(present) > 1)  # a bracket alone is common in prose
            # Without the first, the model began at a call's own marker. Only an `at_start` call may begin at the [.
            if not present and index == 0 and not self._format.at_start:
                self._state.note("".join(self._wrapper_opener[1:]), is_marker=False)
                return

    def _next_in_wrapper(self) -> Reading[bool]:
        """Read the wrapper's closer or one more call, and return whether more calls may follow."""
        cursor = self._cursor
        cursor.mark()
        separators = [self._format.separator.strip() or ","]
        if self._format.at_start:  # calls without markers may also have a semicolon between them
            separators.append(";")
        separator = yield from cursor.take_after_space(*separators)
        if (yield from self._state.take_closers(wrapper_of(self._format).close)):
            cursor.release()
            self.wrapper_is_open = False
            return False
        try:
            return (yield from self._call())
        except BrokenSyntaxError as error:
            if self._state.name or (separator and cursor.unread):  # the model meant to write another call
                self._report(error)
            if cursor.cut_off:
                cursor.position = len(cursor.text)  # the start of a call that was cut off must not show as content
                cursor.release()
            else:
                cursor.rewind()
            return False

    def _call(self) -> Reading[bool]:
        """Read one call, and return whether it was complete. Raise `BrokenSyntaxError` only if it never began."""
        call, builder = self._format.call, self._builder
        judge = self._state.judge = QuoteJudge(self._ending)
        try:
            if not builder.in_call:  # otherwise `call_to` has named and committed this call
                self._state.name = self._state.id = ""
            has_body = yield from self._head(call.head)
            if has_body:
                yield from self._body()
            else:
                self._state.commit()
            yield from self._state.take_closers(call.tail)
        except BrokenSyntaxError as error:
            if not builder.in_call:
                raise
            self._report(error)
            # A reader sees `cut_off` only if it was waiting for more text, so the cut caused this error.
            cut_off = self._cursor.cut_off
            if cut_off:
                self._cursor.position = len(self._cursor.text)
            elif judge.has_met_bare_quote or isinstance(error, AmbiguousTextError):
                # The end of a string is unclear, as after an unescaped quote. Its rest must not show as content.
                yield from self._cursor.until(markers(*self._ending.markers), discard)
                yield from self._state.take_closers(call.tail)
            builder.end_call("abandoned" if cut_off else "broken")
            return False
        builder.end_call("complete")
        return True

    def _report(self, error: BrokenSyntaxError, subject: Subject = "call") -> None:
        """Record the fault for a trace, with its place as the number of characters that follow it."""
        self._builder.add_mismatch(error.cause, self._cursor.remaining + error.consumed, subject)

    def _head(self, parts: Iterable[Part]) -> Reading[bool]:
        """Read the part of a call before its arguments. Return False if the call's closer comes first."""
        cursor = self._cursor
        for part in parts:
            if isinstance(part, str) and not part.strip():
                continue
            yield from cursor.whitespace()
            if isinstance(part, Name):
                yield from self._read_name(part)
            elif isinstance(part, Id):
                self._state.id = yield from cursor.run(_ID)
                self._state.note(self._state.id, is_marker=False)
            elif isinstance(part, Index):
                self._state.note((yield from cursor.run(CALL_NUMBER)), is_marker=False)
            elif isinstance(part, Maybe):
                if (yield from cursor.peek(*markers_in(part.parts[:1]))):
                    yield from self._head(part.parts)
            elif isinstance(part, str) and (yield from cursor.take(part.strip())):
                self._state.note(part.strip())
            else:
                expected = str(part).strip()
                closer = self._call_closer
                # A call without arguments may close right after its name. That cannot be told if the expected marker
                # begins like the closer, as ```json does like ```, or if the format has no closer.
                if self._state.name and not expected.startswith(closer) and (yield from cursor.peek(closer)):
                    return False
                raise BrokenSyntaxError(f"expected {expected}")
        return True

    def _read_name(self, form: Name) -> Reading[None]:
        """Read the tool's name. A word such as `functions.get_tide:0`, with a counter, is the call's id too."""
        word = yield from self._cursor.run(self._name_pattern)
        name = word.removeprefix(form.prefix)
        number = ""
        if form.counter and form.counter in name:
            stem, _, suffix = name.rpartition(form.counter)
            if suffix.isdigit():
                name, number = stem, suffix
        if not name:
            raise BrokenSyntaxError("expected the tool's name")
        self._state.set_name(self._state.name or name)  # if the format names the tool twice, the first name counts
        self._state.id = f"{form.prefix}{name}{form.counter}{number}" if number else ""
        self._state.note(word, is_marker=False)

    def _body(self) -> Reading[None]:
        """Read the arguments with the reader for the format's kind of body, and commit the call once they begin."""
        cursor, call, builder = self._cursor, self._format.call, self._builder
        if isinstance(call.body, Object) and markers_in(call.head[-1:]):
            self._state.commit()  # a marker such as [ARGS] has already announced the arguments
        yield from cursor.whitespace()
        match call.body:
            case Envelope():
                yield from self._envelope.read(call.body)
            case Parameters() | Elements():
                opener = arguments_opener(self._format)
                if not (yield from cursor.peek(opener, self._call_closer)):
                    raise BrokenSyntaxError(f"expected {opener} or {self._call_closer}")
                self._state.commit()
                reader = ParameterReader if isinstance(call.body, Parameters) else ElementReader
                types = builder.types_of(self._state.name)
                yield from reader(cursor, builder.add_arguments, self._format, types).members()
            case Object() | Keywords():
                yield from self._bracketed(call.body)

    def _bracketed(self, body: Object | Keywords) -> Reading[None]:
        """Read arguments that are written as `{...}` or `(...)`, or accept that a call has none."""
        cursor, builder = self._cursor, self._builder
        opener, closer = ("{", "}") if isinstance(body, Object) else ("(", ")")
        if (yield from cursor.take(opener)):
            self._state.note(opener)
            self._state.commit()
            types = builder.types_of(self._state.name)
            emit: Sink = builder.add_arguments
            read_quoted = None
            if body.values.quotes_all:  # a number may have quotes too, as in `days:<escape>2<escape>`
                earlier = EarlierValues(emit, types)
                emit = earlier.emit
                read_quoted = partial(self._quoted_argument, body.values.raw_quote, earlier, types)
            reader = ValueReader(cursor, emit, body.values, types, self._state.judge)
            yield from reader.members(closer, read_first=read_quoted)
            if (yield from self._was_closed_early(body)):
                raise BrokenSyntaxError(f"the arguments go on after their closing {closer}")
        elif (yield from cursor.peek(self._call_closer)):  # the call closes without arguments
            self._state.commit()
        elif builder.in_call and (yield from cursor.peek('"')):  # the arguments are JSON inside a string
            yield from self._envelope.read_encoded_arguments()
        else:
            are_left_out = (yield from cursor.at_end()) or (yield from cursor.peek(*self.openers))
            may_leave_out = builder.in_call and not cursor.cut_off and not builder.types_of(self._state.name).required
            if not (are_left_out and may_leave_out):
                raise BrokenSyntaxError(f"expected {opener}, which opens the arguments")

    def _quoted_argument(self, quote: str, earlier: EarlierValues, types: ParameterTypes, key: str) -> Reading[bool]:
        """Read a value between the format's own quotes as its schema's type. Return False if no quote opens it."""
        cursor = self._cursor
        if not (yield from cursor.take(quote)):
            return False
        value = RawValue(earlier, types, key)
        if not (yield from cursor.until(markers(quote), value.add)):
            raise BrokenSyntaxError(f"the value of {key} lacks its closing {quote}")
        cursor.position += len(quote)
        value.close()
        return True

    def _was_closed_early(self, body: Object | Keywords) -> Reading[bool]:
        """Return whether more arguments follow the closing bracket, which shows that the bracket came too early."""
        cursor = self._cursor
        if isinstance(body, Keywords) and (yield from cursor.peek(*_RUNS_ON)):
            return True  # an unescaped quote ended a string early, and a bracket inside it ended the call
        if self._call_closer and (yield from self._state.quote_follows()):
            return True  # a quoted key stands where the call's closer should
        with cursor.peeking():
            if not (yield from cursor.take_after_space(",")):
                return False
            if self._call_closer:
                return True
            # Where calls have no closer, a comma may also lead to another call or to prose, so a key must follow.
            yield from cursor.whitespace()
            key = yield from cursor.run(_KEY)
            return bool((yield from cursor.peek("="))) if isinstance(body, Keywords) else key.startswith('"')
