"""Decides whether a quote ends its string, or is a bare quote: one that the model forgot to escape.

A quote can end a string only if the call can go on after it, so the judge looks ahead. Bare quotes nearly always come
in pairs. After an even number of them, a quote that can end the string does so, which is how valid JSON reads. After an
odd number, it more likely closes a pair, as in `"print("hi")"`. Where two readings remain, the call is broken.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from tabby_core.api import Keywords, ToolFormat
from tabby_core.syntax.literals import FENCES, TOOL_NAME, markers_in, wrapper_of
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.cursor import Cursor, Reading
from tabby_core.syntax.parser.errors import AmbiguousTextError, BrokenSyntaxError
from tabby_core.syntax.parser.event_builder import ParseOptions

KeyReader = Callable[[Cursor], Reading[str]]

CLOSING_BRACKETS = re.compile(r"[\]})\s]{1,200}")
_USUAL_KEY = re.compile(r"[\w$@][\w$@.: -]*")
_SPACE = r"[ \t\r\n]*"  # as `Cursor.whitespace` reads it, so that a shortcut gives the same result as the long way
_NEXT_KEY = re.compile(rf'{_SPACE},{_SPACE}"{_USUAL_KEY.pattern}"{_SPACE}:')
# A closing bracket, and then a name where a call without markers has it: at once, or as an envelope's first value.
_NEXT_CALL = re.compile(r"""[)}][\s,;{]{0,40}(?:"\w+":\s?")?([\w.-]+)["(]""")
# A quote and then a closing bracket or a key, which could be the real end of a string.
_ANOTHER_END = re.compile(r"""["']\s*(?:[})]|,\s*["']?\w+["']?\s*[:=])""")
_TWO_READINGS = "a quote inside a string has no backslash before it, so the string's end is unclear"


@dataclass
class Container:
    """An object or an array that is being read."""

    closer: str
    schema_keys: Callable[[], Collection[str]] | None = None  # gives the keys that the schema names; None for an array
    given: set[str] = field(default_factory=set)  # the keys so far


class _Next(Enum):
    """What follows a quote, if it is taken for the end of its string."""

    TEXT = auto()  # nothing that the syntax allows
    END = auto()  # the end of the call, and then a marker or the end of the output
    ENTRY = auto()  # an item of an array, or a key that may well come here
    GUESS = auto()  # a key that the schema does not expect, or what may be another call
    STRANGE_KEY = auto()  # a key that the schema does not expect, and that looks more like code than like a name
    UNCLEAR = auto()  # text that reads as well inside the string as outside it


class CallEnding:
    """What may follow the arguments of a call, in one reply."""

    def __init__(self, format_: ToolFormat, openers: Collection[str], options: ParseOptions) -> None:
        closers = markers_in((*format_.call.tail, *wrapper_of(format_).close))
        self.closers = [marker for marker in closers if len(marker) > 1]  # a lone bracket proves nothing
        others = [*openers, *format_.markup, *options.end_markers]
        if format_.messages:
            others.append(format_.messages.end)
        # Any of these shows that the call is over. A Markdown fence does not, because strings often hold one.
        self.markers = [marker for marker in (*self.closers, *others) if len(marker) > 1 and marker not in FENCES]
        self.tool_names = {tool.name for tool in options.tools or ()}
        self.separators = [*markers_in([format_.separator]), *openers]  # what may lead to another call
        if format_.at_start:  # its calls have no marker
            self.separators += [";", ","]
        self.begins_with_name = isinstance(format_.call.body, Keywords)  # calls look like f(key=value)

    def is_next_after_brackets(self, cursor: Cursor) -> Reading[bool]:
        """Return whether the call's closer comes next, after any closing brackets. This consumes them."""
        return bool((yield from cursor.run(CLOSING_BRACKETS)) and (yield from cursor.peek(*self.closers)))


class QuoteJudge:
    """Judges the quotes of one call. Its `ValueReader` keeps `open` up to date."""

    def __init__(self, ending: CallEnding) -> None:
        self.ending = ending
        self.open: list[Container] = []  # from the outermost in
        self.has_met_bare_quote = False
        self._is_in_doubt = False  # a string may have ended early, so a later bare quote may be its real end
        self._bare_quotes = 0  # in the present string
        self._has_passed_an_end = False  # one of those bare quotes could have ended the string

    def ends_string(self, cursor: Cursor, quote: str, text: list[str], read_key: KeyReader) -> Reading[bool]:
        """Return whether the quote that was just consumed ends its string, whose pieces so far are `text`."""
        # The usual case needs no look-ahead: the string is in an object, and a comma and the next key follow it.
        if not self._bare_quotes and self.open[-1].schema_keys and _NEXT_KEY.match(cursor.text, cursor.position):
            return True
        if quote == "'" and text:
            last_letter = text[-1][-1]
            if last_letter.isalpha() and (yield from cursor.peek_letter()).isalpha():
                return False  # an apostrophe, which has no partner
        if not text and (yield from cursor.peek(quote * 2, quote)) == quote:  # just one more follows, and not two
            raise AmbiguousTextError("a string begins with three quotes, which JSON does not have")
        following = yield from cursor.look_ahead(lambda ahead: self._next(ahead, quote, read_key))
        is_odd = self._bare_quotes % 2 == 1  # then this quote more likely closes a pair than ends the string
        if cursor.cut_off and self._bare_quotes:
            raise BrokenSyntaxError("the text ends where a string may go on")
        if following is _Next.UNCLEAR and not is_odd:
            raise AmbiguousTextError(_TWO_READINGS)
        # The weaker the evidence for an end, the fewer bare quotes may have come before it.
        if (
            following in (_Next.END, _Next.ENTRY)
            or (following is _Next.GUESS and not is_odd)
            or (following is _Next.STRANGE_KEY and not self._bare_quotes)
        ):
            # One of the quotes that were taken for bare may have been the real end.
            if (is_odd and self._has_passed_an_end) or (self._bare_quotes and self._has_swallowed("".join(text))):
                raise AmbiguousTextError(_TWO_READINGS)
            if is_odd or following is _Next.STRANGE_KEY:
                self._is_in_doubt = True
            self._bare_quotes = 0
            self._has_passed_an_end = False
            return True
        if self._is_in_doubt:
            raise AmbiguousTextError(_TWO_READINGS)
        self._bare_quotes += 1
        if following in (_Next.GUESS, _Next.STRANGE_KEY):
            self._has_passed_an_end = True
        self.has_met_bare_quote = True
        return False

    def _has_swallowed(self, text: str) -> bool:
        """Return whether a string holds a marker, a call or a missing argument, so has run past its end."""
        if any(marker in text for marker in self.ending.markers):
            return True
        if not self.ending.tool_names.isdisjoint(_NEXT_CALL.findall(text)):
            return True
        missing_keys: set[str] = set()
        for container in self.open:
            if container.schema_keys:
                missing_keys |= set(container.schema_keys()) - container.given
        key_pattern = r"""["'](\w+)["']\s*:"""  # as in "days":
        if self.ending.begins_with_name:
            key_pattern += r"""|["'][\s,;]+(\w+)\s*="""  # as in ", days=
        return any(not missing_keys.isdisjoint(match.groups()) for match in re.finditer(key_pattern, text))

    def _next(self, cursor: Cursor, quote: str, read_key: KeyReader) -> Reading[_Next]:
        """Read on as if the quote ended its string, for as far as it takes to tell whether it can."""
        for container in reversed(self.open):
            if (yield from cursor.look_ahead(self.ending.is_next_after_brackets)):
                return _Next.END
            space = yield from cursor.whitespace()
            comma = yield from cursor.take(",")
            yield from cursor.whitespace()
            if (yield from cursor.at_end()):
                return _Next.END
            if (yield from cursor.take(container.closer)):
                continue
            if not comma and (yield from cursor.take("+")):  # "a" + "b" may be code in the string, or two strings
                yield from cursor.whitespace()
                return _Next.UNCLEAR if (yield from cursor.peek(quote)) else _Next.TEXT
            if container.schema_keys:
                return (yield from _member(cursor, container, read_key, has_comma=bool(comma)))
            if comma:
                return _Next.ENTRY
            # In an array, "a" "b" may be one string, or two that lack their comma.
            return _Next.UNCLEAR if space and (yield from cursor.peek(quote)) else _Next.TEXT
        return (yield from self._after_call(cursor))

    def _after_call(self, cursor: Cursor) -> Reading[_Next]:
        """Judge the text after the bracket that would close the call."""
        ending = self.ending
        if (yield from cursor.peek('"', "'", "\\")):  # the bracket was inside a string, as in "f("x")"
            return _Next.TEXT
        yield from cursor.take_after_space("]", FENCES[1])  # the end of a list of calls, or of a Markdown fence
        yield from cursor.whitespace()
        if (yield from cursor.at_end()) or (yield from cursor.peek(*ending.markers)):
            return _Next.END
        if (yield from cursor.peek(*ending.separators)):
            return _Next.GUESS
        if ending.begins_with_name and (yield from cursor.run(TOOL_NAME)) and (yield from cursor.peek("(")):
            return _Next.GUESS
        if len(self.open) > 1:
            return _Next.GUESS  # text in quotes hardly ever begins with several closing brackets
        # Prose may follow a call. But if it holds a quote that could end the string too, there are two readings.
        prose: list[str] = []
        yield from cursor.until(markers(*ending.markers), prose.append)
        return _Next.UNCLEAR if _ANOTHER_END.search("".join(prose)) else _Next.GUESS


def _member(cursor: Cursor, container: Container, read_key: KeyReader, *, has_comma: bool) -> Reading[_Next]:
    """Judge the text where an object's next key would stand."""
    assert container.schema_keys
    is_quoted = yield from cursor.peek('"', "'")
    try:
        key = yield from read_key(cursor)
    except BrokenSyntaxError:
        return _Next.END if cursor.cut_off else _Next.TEXT  # text that was cut off may have been a key
    if not (yield from cursor.take_after_space(":", "=")):
        return _Next.END if cursor.cut_off else _Next.TEXT
    declared = container.schema_keys()
    is_expected = key in declared and key not in container.given
    if not (is_expected or _USUAL_KEY.fullmatch(key)):
        return _Next.STRANGE_KEY if has_comma else _Next.TEXT
    if has_comma:
        return _Next.ENTRY if is_expected or not declared else _Next.GUESS  # a schema without keys expects any
    # The comma is missing, so only an expected key speaks for an end. Another in quotes may or may not be a key.
    if is_expected:
        return _Next.GUESS
    return _Next.UNCLEAR if is_quoted else _Next.TEXT
