"""Reads the values that models write, and converts them to JSON as they stream.

One lenient reader accepts JSON, Python literals, keys without quotes ("bare" keys), and strings in raw quotes, which
are a format's own quote markers with nothing escaped between them. It mends only what has one reading. That includes a
value of the wrong type, such as "12" where the schema allows only an integer.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property, partial
from json.encoder import encode_basestring as quoted

from tabby_core.api import JSON, Spelling
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.cursor import Cursor, Reading, Sink
from tabby_core.syntax.parser.errors import BrokenSyntaxError
from tabby_core.syntax.parser.quotes import CLOSING_BRACKETS, Container, QuoteJudge
from tabby_core.syntax.parser.scalars import as_one_of, escaped, is_beyond_json, scalar, typed_word
from tabby_core.syntax.parser.strings import StringText
from tabby_core.syntax.schema.types import ANY, ParameterTypes, Path

MAX_DEPTH = 128
MAX_WORD = 400

BARE_KEY = re.compile(rf"""[^\s:=,{{}}()\[\]<>"'][^:=,{{}}()<>"'\n]{{0,{MAX_WORD}}}""")
# Templates also print keys such as dc:title without quotes. Only the schema shows where such a key ends.
DECLARED_KEY = re.compile(r"""[^\s:=,{}()\[\]<>"'][^=,{}<\n]*(?<!\s)""")
KEY_SEGMENT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,100}")  # a later part of a bare key such as og:image

_WORD = re.compile(rf"""[^\s,:=\[\]{{}}()<"']{{1,{MAX_WORD}}}""")
_REST_OF_PHRASE = re.compile(rf"""[^\n,=\[\]{{}}()<"']{{1,{MAX_WORD}}}""")
# Text without quotes is a string, unless it is a placeholder such as "...", or has a comment or another key in it.
_PHRASE = re.compile(r"(?!undefined$|.*(?: #| //|: ))[-+.~/]{0,3}\w.*")
_BRACKETS = {"[": "]", "(": ")"}  # a Python tuple becomes an array


def transcode(text: str, types: ParameterTypes | None = None, path: Path = ()) -> str | None:
    """Return the text as JSON, or None if it is not exactly one value. `path` is its place in the schema of `types`."""
    cursor = Cursor(text.strip(), ended=True)
    parts: list[str] = []
    try:
        next(ValueReader(cursor, parts.append, JSON, types).value(path), None)  # it has all the text, so never waits
    except BrokenSyntaxError:
        return None
    return None if cursor.unread else "".join(parts)


class ValueReader:
    """Reads values from a cursor, and passes their JSON to `emit`.

    With `types`, values get the schema's types. With `judge`, which only a call's own reader has, it also mends
    unescaped quotes, missing quotes, missing commas, and the brackets at the call's end.
    """

    def __init__(
        self,
        cursor: Cursor,
        emit: Sink,
        spelling: Spelling,
        types: ParameterTypes | None = None,
        judge: QuoteJudge | None = None,
    ) -> None:
        self._cursor = cursor
        self._emit = emit
        self._spelling = spelling
        self._types = types or ParameterTypes(None)
        self._judge = judge
        self._open = judge.open if judge else []  # the objects and arrays that are open, which the judge reads
        # JSON keeps its whitespace, so that the next prompt can repeat the call exactly.
        self._keeps_layout = spelling == JSON
        triple_quotes = ('"""', "'''") if spelling.python else ()
        self._quotes = (spelling.raw_quote, *triple_quotes, '"', "'")

    def value(self, path: Path = ()) -> Reading[None]:
        if len(path) > MAX_DEPTH:
            raise BrokenSyntaxError(f"values nest more than {MAX_DEPTH} deep")
        opener = yield from self._cursor.take(*self._quotes, "{", *_BRACKETS)
        if opener == "{":
            self._emit("{")
            yield from self.members("}", path)
            self._emit("}")
        elif opener in _BRACKETS:
            self._emit("[")
            yield from self._items(_BRACKETS[opener], path)
            self._emit("]")
        elif not opener:
            self._emit((yield from self._bare_value(self._types.at(path))))
        elif "string" in self._types.at(path):
            self._emit('"')
            yield from self.rest_of_string(opener)
            self._emit('"')
        else:
            self._emit((yield from self._quoted_value(opener, path)))

    def members(
        self, closer: str, path: Path = (), read_first: Callable[[str], Reading[bool]] | None = None
    ) -> Reading[None]:
        """Emit the rest of an object, without braces. `read_first(key)` returns whether it has read the key's value."""
        container = Container(closer, partial(self._types.keys_at, path))
        self._open.append(container)
        while (separator := (yield from self._next_entry(container, first=not container.given))) is not None:
            key = yield from self.key(self._cursor)
            before = yield from self._cursor.whitespace()
            if not (yield from self._cursor.take(":", "=")):
                raise BrokenSyntaxError("expected a colon or an equals sign after the key")
            after = yield from self._cursor.whitespace()
            # With raw quotes, keys are bare and may hold colons, so in `og:image:1` the key is still going on.
            while self._spelling.raw_quote and (segment := (yield from self._key_segment())):
                key += ":" + segment
                after = yield from self._cursor.whitespace()
            container.given.add(key)
            colon = f"{before}:{after}" if self._keeps_layout else ": "
            self._emit(f'{separator}"{key}"{colon}')
            name = json.loads(f'"{key}"') if "\\" in key else key  # the key without its escapes
            if not (read_first and (yield from read_first(name))):
                yield from self.value((*path, name))
        self._open.pop()

    def rest_of_string(self, quote: str) -> Reading[None]:
        """Read a string whose opening quote has been consumed, and emit it without quotes."""
        return self._string(self._cursor, quote, self._emit, self._judge)

    def key(self, cursor: Cursor) -> Reading[str]:
        """Read a key, and return it escaped for JSON, without quotes."""
        if quote := (yield from cursor.take(*self._quotes)):
            parts: list[str] = []
            yield from self._string(cursor, quote, parts.append, judge=None)
            return "".join(parts)
        if key_and_mark := (yield from cursor.peek(*self._odd_keys)):
            key = key_and_mark[:-1]  # the : or = stays unread
            cursor.position += len(key)
            return escaped(key)
        if key := (yield from cursor.run(BARE_KEY)):
            return escaped(key.strip())
        raise BrokenSyntaxError("expected a key")

    @cached_property
    def _odd_keys(self) -> list[str]:
        """The schema's keys that `BARE_KEY` would cut short, such as `dc:title`, each with a : or = after it."""
        odd = {key for key in self._types.all_keys if DECLARED_KEY.fullmatch(key) and not BARE_KEY.fullmatch(key)}
        return [key + mark for key in sorted(odd, key=len, reverse=True) for mark in ":="]

    def _key_segment(self) -> Reading[str]:
        """Read the next part of a bare key such as `og:image`, with the colon after it. Otherwise consume nothing."""
        cursor = self._cursor
        segment = yield from cursor.run(KEY_SEGMENT)
        if cursor.text.startswith(":", cursor.position) and segment:
            cursor.position += 1
            return segment
        cursor.position -= len(segment)
        return ""

    def _items(self, closer: str, path: Path) -> Reading[None]:
        container = Container(closer)
        self._open.append(container)
        index = 0
        while (separator := (yield from self._next_entry(container, first=index == 0))) is not None:
            self._emit(separator)
            yield from self.value((*path, index))
            index += 1
        self._open.pop()

    def _next_entry(self, container: Container, *, first: bool) -> Reading[str | None]:
        """Return the separator to emit before the next entry, or None after the closer. Drop a trailing comma."""
        cursor, judge = self._cursor, self._judge
        before = yield from cursor.whitespace()
        comma = "" if first else (yield from cursor.take(","))
        after = yield from cursor.whitespace()
        if (yield from cursor.take(container.closer)):
            if self._keeps_layout:
                self._emit(before + after)
            return None
        if first or comma:
            if self._keeps_layout:
                return before + comma + after
            return ", " if comma else ""
        # A comma or a bracket is missing or wrong. Wrong brackets just before the call's closer are dropped.
        if judge and (yield from cursor.look_ahead(judge.ending.is_next_after_brackets)):
            yield from cursor.run(CLOSING_BRACKETS)
        if judge and (yield from cursor.peek(*judge.ending.closers)):
            return None  # the call's closer stays unread, so it ends each container that is still open
        if judge and container.schema_keys and (yield from cursor.look_ahead(self._declared_key)):
            return ", "  # a key from the schema follows, so only its comma is missing
        raise BrokenSyntaxError(f"expected a comma or {container.closer}")

    def _declared_key(self, cursor: Cursor) -> Reading[bool]:
        try:
            return (yield from self.key(cursor)) in self._types.all_keys and bool((yield from cursor.peek(":", "=")))
        except BrokenSyntaxError:
            return False

    def _bare_value(self, types: frozenset[str]) -> Reading[str]:
        """Return the JSON for a value without quotes: a number, a keyword, or a string whose quotes were left out."""
        cursor = self._cursor
        word = yield from cursor.run(_WORD)
        if word and self._judge:
            # Several words are a string if they fill the whole entry, as in {"city": New York}.
            later_words = yield from cursor.run(_REST_OF_PHRASE)
            phrase = (word + later_words).rstrip()
            if not scalar(phrase) and _PHRASE.fullmatch(phrase) and (yield from cursor.peek(*",]})\n")):
                return quoted(phrase)
            cursor.position -= len(later_words)  # it is no such string, so only the first word is consumed
        if literal := scalar(word):
            return literal if types is ANY else typed_word(word, literal, types)
        # A format with raw quotes may leave them off one word. NaN and the like have no JSON, so become strings.
        if word and (self._spelling.raw_quote or is_beyond_json(word)):
            return quoted(word)
        cause = f"{word} is no value, as a string needs quotes" if word else "expected a value"
        raise BrokenSyntaxError(cause, consumed=len(word))

    def _quoted_value(self, quote: str, path: Path) -> Reading[str]:
        """Read a string where the schema allows none. If its text is a value that the schema allows, return that."""
        parts = ['"']
        yield from self._string(self._cursor, quote, parts.append, self._judge)
        as_string = "".join(parts) + '"'
        text = json.loads(as_string)
        if text.lstrip()[:1] in ("", '"', "'"):  # only one layer of quotes is taken off
            return as_string
        inner = transcode(text, self._types, path)
        return (inner and as_one_of(inner, self._types.at(path))) or as_string

    def _string(self, cursor: Cursor, quote: str, emit: Sink, judge: QuoteJudge | None) -> Reading[None]:
        stops = markers(quote) if quote == self._spelling.raw_quote else markers(quote, "\\")
        text = StringText(cursor, emit, python=self._spelling.python or quote == "'")
        written: list[str] = []  # the string's text so far, which the judge looks at

        def add(piece: str) -> None:
            written.append(piece)
            text.add(piece)

        while stop := (yield from cursor.until(stops, add)):
            cursor.position += len(stop)
            if stop == "\\":
                written.append(stop)
                yield from text.read_escape()
            elif (yield from self._ends_string(cursor, quote, written, judge)):
                text.close()
                return
            else:
                add(quote)  # the model forgot to escape this quote
        raise BrokenSyntaxError(f"a string lacks its closing {quote}")

    def _ends_string(self, cursor: Cursor, quote: str, written: list[str], judge: QuoteJudge | None) -> Reading[bool]:
        """Return whether the quote that was just consumed ends its string, and is not an unescaped part of it."""
        if judge and len(quote) == 1:
            return (yield from judge.ends_string(cursor, quote, written, self.key))
        # Some templates do not escape apostrophes, and their models copy that.
        return quote != "'" or (yield from cursor.look_ahead(_delimiter_follows))


def _delimiter_follows(cursor: Cursor) -> Reading[bool]:
    yield from cursor.whitespace()
    return (yield from cursor.at_end()) or bool((yield from cursor.peek(*",:=)]}")))
