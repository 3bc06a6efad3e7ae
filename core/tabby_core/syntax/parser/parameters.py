"""Reads arguments that stand between tags, such as `<parameter=port>Brest</parameter>`, and writes them as JSON.

These formats escape nothing, so a value may itself contain a closing tag. A closing tag therefore ends a value only if
something that the format allows comes after it, such as the next key or the end of the call.
"""

from contextlib import suppress
from json.encoder import encode_basestring as quoted

from tabby_core.api import Parameters, ToolFormat
from tabby_core.syntax.literals import CALL_NUMBER, CDATA, TOOL_NAME, around_name, closers, first_marker, json_openers
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.cursor import Cursor, Reading, Sink, discard
from tabby_core.syntax.parser.earlier_values import EarlierValues
from tabby_core.syntax.parser.errors import BrokenSyntaxError
from tabby_core.syntax.parser.raw_value import RawValue
from tabby_core.syntax.schema.types import ParameterTypes

_CDATA_OPENER, _CDATA_CLOSER = CDATA


def key_endings(tags: Parameters) -> tuple[str, ...]:
    """Return the strings that end a key, and that a key therefore cannot contain."""
    return (*(tag.strip() for tag in (*tags.key, *tags.value) if tag.strip()), "\n")


class ParameterReader:
    """Reads the arguments of one call in a `Parameters` format."""

    def __init__(self, cursor: Cursor, emit: Sink, format_: ToolFormat, types: ParameterTypes) -> None:
        tags = format_.call.body
        assert isinstance(tags, Parameters)
        self._cursor = cursor
        self._earlier = EarlierValues(emit, types)
        self._format = format_
        self._tags = tags
        self._types = types
        self._call_closer, self._wrapper_closer = closers(format_)
        self._key_opener, self._key_closer = (tag.strip() for tag in tags.key)
        self._value_opener, self._value_closer = (tag.strip() for tag in tags.value)
        self._keys: set[str] = set()  # the keys that have come
        self._keys_ahead: set[str] | None = None  # the keys in the rest of the call; looked up on first use

    def members(self) -> Reading[None]:
        """Read up to the call's closer, and emit the arguments as a JSON object without its braces."""
        cursor = self._cursor
        separator = ""
        while True:
            yield from cursor.whitespace()
            if (yield from cursor.peek(self._call_closer, self._wrapper_closer)):
                return
            if not (yield from cursor.take(self._key_opener)):
                with cursor.peeking():
                    is_over = ((yield from cursor.at_end()) and not cursor.cut_off) or (yield from self._next_call())
                if is_over and self._keys.issuperset(self._types.required):
                    return  # every required argument is there, and only the closer is not
                raise BrokenSyntaxError(f"expected {self._key_opener} or {self._call_closer}")
            key = yield from self._key()
            self._keys.add(key)
            self._earlier.emit(f"{separator}{quoted(key)}: ")
            separator = ", "
            value = yield from self._open_value(key)
            if self._tags.cdata and (yield from cursor.take(_CDATA_OPENER)):
                yield from self._cdata(value)
            else:
                yield from self._value(value)

    def _key(self) -> Reading[str]:
        """Return the key, and consume its closer. The closer may be missing if the value's opener follows."""
        cursor = self._cursor
        parts: list[str] = []
        stop = yield from cursor.until(markers(*key_endings(self._tags)), parts.append)
        yield from cursor.whitespace()
        if not (stop and (yield from cursor.peek(self._key_closer, self._value_opener))):
            raise BrokenSyntaxError(f"expected {self._key_closer} after the key")
        yield from cursor.take(self._key_closer)
        return "".join(parts).strip()

    def _open_value(self, key: str) -> Reading[RawValue]:
        """Consume a value's opener, which in some formats says whether it is JSON or text, and return its reader."""
        cursor, tags = self._cursor, self._tags
        space = opener = ""
        if self._value_opener:
            space = yield from cursor.whitespace()
            opener = yield from cursor.take(self._value_opener, *(text.strip() for text in json_openers(tags).values()))
        opener_tells_type = bool(tags.json_opener and opener)
        if opener_tells_type and opener != self._value_opener:
            value = RawValue(self._earlier, self._types, key, marked="json")  # as by `string="false">`
        elif opener_tells_type and "string" in self._types.at((key,)):
            value = RawValue(self._earlier, self._types, key, marked="string")  # only if the schema allows one
        else:
            value = RawValue(self._earlier, self._types, key)
        if not opener:
            # The value has no opener. Skip the opener's last bracket and the format's gap, and keep any other
            # whitespace as part of the value.
            yield from cursor.take(tags.json_opener[-1:])
            if self._value_opener and (yield from cursor.peek(self._key_opener, self._call_closer)):
                raise BrokenSyntaxError(f"the value of {key} is missing")
            if space := space.removeprefix(tags.gap):
                value.add(space)
        yield from cursor.take(tags.frame)
        return value

    def _value(self, value: RawValue) -> Reading[None]:
        """Pass a value's text to `value`, up to the tag that ends it. A tag that cannot end it is part of the text."""
        cursor, frame = self._cursor, self._tags.frame
        endings = (self._value_closer, self._call_closer, self._key_opener)
        stops = markers(*endings, *(frame + ending for ending in endings))
        while stop := (yield from cursor.until(stops, value.add)):
            tag = stop.removeprefix(frame)
            cursor.position += len(stop) - len(tag)  # skips the frame
            if (yield from self._ends_value(tag)):
                value.close()
                return
            cursor.take_as_text(tag)
            value.add(stop)
        if not cursor.cut_off:
            value.settle_as_string()  # emits the text that was held back, so that the broken call shows it
        raise BrokenSyntaxError(f"a value lacks its closing {self._value_closer}")

    def _cdata(self, value: RawValue) -> Reading[None]:
        value.settle_as_string()  # CDATA holds only strings
        stops = markers(_CDATA_CLOSER + self._tags.frame + self._value_closer)
        if not (ending := (yield from self._cursor.until(stops, value.add))):
            raise BrokenSyntaxError(f"a value lacks its closing {_CDATA_CLOSER}{self._value_closer}")
        self._cursor.position += len(ending)
        value.close()

    def _ends_value(self, tag: str) -> Reading[bool]:
        """Return whether the tag that comes next ends the value. If it does and is the value's closer, consume it."""
        cursor = self._cursor
        if tag == self._key_opener:
            return (yield from self._opens_lost_key())
        cursor.mark()
        cursor.position += len(tag)
        yield from cursor.whitespace()
        is_value_closer = tag == self._value_closer
        ends_value = yield from (self._may_follow_value() if is_value_closer else self._may_follow_call())
        cursor.rewind()
        if ends_value and is_value_closer:
            cursor.position += len(tag)
        return ends_value

    def _opens_lost_key(self) -> Reading[bool]:
        """Return whether a key's opener inside a value is real: it opens a required key that comes nowhere else."""
        missing = (key for key in self._types.required if key not in self._keys)
        openings = {self._key_opener + key + self._key_closer: key for key in missing}
        if not (opening := (yield from self._cursor.peek(*openings))):
            return False
        if self._keys_ahead is None:
            self._keys_ahead = yield from self._cursor.look_ahead(self._later_keys)
        return openings[opening] not in self._keys_ahead

    def _later_keys(self, cursor: Cursor) -> Reading[set[str]]:
        """Return the keys that follow this value, assuming that no closer was left out."""
        reader = ParameterReader(cursor, discard, self._format, ParameterTypes(None))
        with suppress(BrokenSyntaxError):
            yield from reader._value(RawValue(reader._earlier, reader._types, key="", marked="string"))
            yield from reader.members()
        return reader._keys

    def _may_follow_value(self) -> Reading[bool]:
        """Return whether the next key, the call's closer or what may follow a call comes next. The caller rewinds."""
        cursor = self._cursor
        if (yield from cursor.peek(self._key_opener, self._call_closer)):
            return True
        wrapper_is_closed = yield from cursor.take(self._wrapper_closer)
        yield from cursor.whitespace()
        messages = self._format.messages
        if wrapper_is_closed and messages and (yield from cursor.peek(messages.end)):
            return True
        return (yield from cursor.at_end()) or (yield from self._next_call())

    def _may_follow_call(self) -> Reading[bool]:
        """Return whether the wrapper's closer or the reply's own end comes next, as after a real call's closer."""
        cursor = self._cursor
        if (yield from cursor.peek(self._wrapper_closer)):
            return True
        return (yield from cursor.at_end()) and not cursor.cut_off

    def _next_call(self) -> Reading[bool]:
        """Try to read the head of another call, and return whether it is there. If so, this call lacks its closer."""
        cursor = self._cursor
        before, after = around_name(self._format)  # the markers on each side of the tool's name
        if self._format.wrapper:
            yield from cursor.take(first_marker(self._format.wrapper.open))
        for marker in before:
            if not (yield from cursor.take_after_space(marker)):
                return False
        if not (before and (yield from cursor.run(TOOL_NAME))):
            return False
        for marker in after:
            yield from cursor.take_after_space(marker)
            yield from cursor.run(CALL_NUMBER)  # some formats number their calls, as in index="1"
        return bool((yield from cursor.take_after_space(self._key_opener, self._call_closer)))
