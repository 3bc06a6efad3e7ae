"""Reads an envelope: a call written as one JSON object, such as `{"name": "f", "arguments": {}}`, in any key order."""

import json

from tabby_core.api import JSON, Envelope
from tabby_core.syntax.literals import FENCES, TOOL_NAME
from tabby_core.syntax.parser.call_state import CallState
from tabby_core.syntax.parser.cursor import Cursor, Reading, discard
from tabby_core.syntax.parser.errors import AmbiguousTextError, BrokenSyntaxError
from tabby_core.syntax.parser.event_builder import EventBuilder
from tabby_core.syntax.parser.quotes import Container, QuoteJudge
from tabby_core.syntax.parser.values import ValueReader, transcode


class EnvelopeReader:
    """Reads the envelopes of one reply."""

    def __init__(self, cursor: Cursor, builder: EventBuilder, state: CallState, *, recover: bool) -> None:
        self._cursor = cursor
        self._builder = builder
        self._state = state
        self._recover = recover

    def read(self, envelope: Envelope) -> Reading[None]:
        """Read one envelope, and emit its arguments. The fields of `envelope` are the format's names for the keys."""
        cursor = self._cursor
        fenced = self._recover and (yield from cursor.take(*FENCES))
        if not (yield from cursor.take_after_space("{")):
            raise BrokenSyntaxError("expected a JSON object")
        self._state.note("{", is_marker=False)
        yield from cursor.whitespace()
        if (yield from cursor.peek('"')):
            self._state.note('"')  # the quote counts as a marker, because a brace alone is common in prose
        early_arguments: str | None = None  # arguments that come before the name must wait for it
        has_name = False
        container = Container("}", schema_keys=lambda: (envelope.name, envelope.arguments, envelope.id))
        # The judge needs to know which brackets are open, to tell whether a quote can end a string.
        self._state.judge.open.append(container)
        # Models also use the keys of other formats, and OpenAI's "id" and "type".
        argument_keys = [envelope.arguments, "parameters"]
        if self._recover:
            argument_keys.append("arguments")
        while key := (yield from self._key()):
            container.given.add(key)
            if key == envelope.name and not has_name:
                has_name = True
                yield from self._name()
            elif key in argument_keys and not self._builder.in_call:
                early_arguments = yield from self._arguments()
            elif key in (envelope.id, "id", "type"):
                self._state.id = str(json.loads((yield from self._value_text())))
            else:
                own_keys = f'"{envelope.name}" and "{envelope.arguments}"'
                raise BrokenSyntaxError(f'the key "{key}" does not belong beside {own_keys}')
        if not self._state.name:
            raise BrokenSyntaxError(f'the key "{envelope.name}" is missing')
        self._state.commit()
        if early_arguments is not None:
            self._write_arguments(early_arguments)
        if (yield from self._state.quote_follows()):
            raise BrokenSyntaxError("more keys follow the brace that closes the call")
        if fenced:
            yield from self._state.take_closers(FENCES[1:])

    def _key(self) -> Reading[str]:
        """Consume the next key and its colon, and return the key. Return the empty string where the envelope ends."""
        cursor = self._cursor
        comma = yield from cursor.take_after_space(",")
        if (yield from cursor.take_after_space("}")):
            return ""
        if self._builder.in_call and not comma and not (yield from cursor.peek('"')):
            return ""  # the arguments are complete, and only the envelope's closing brace is missing
        key = yield from ValueReader(cursor, discard, JSON).key(cursor)
        yield from cursor.whitespace()
        if not (key and (yield from cursor.take(":"))):
            raise BrokenSyntaxError("expected a key and a colon")
        yield from cursor.whitespace()
        return key

    def _name(self) -> Reading[None]:
        name = json.loads((yield from self._value_text()))
        if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            raise BrokenSyntaxError("the tool's name must be one word in quotes")
        self._state.set_name(self._state.name or name)  # a name that came before the envelope takes precedence

    def _arguments(self) -> Reading[str | None]:
        """Stream the arguments. If the tool's name is not yet known, return them as JSON text instead."""
        if not self._state.name:
            return (yield from self._value_text(self._state.judge))
        self._state.commit()
        if (yield from self._cursor.take("{")):
            types, judge = self._builder.types_of(self._state.name), self._state.judge
            yield from ValueReader(self._cursor, self._builder.add_arguments, JSON, types, judge).members("}")
        else:
            yield from self.read_encoded_arguments()
        return None

    def read_encoded_arguments(self) -> Reading[None]:
        """Read arguments that are not a plain object. If they are a string that contains one, they still stream."""
        judge = self._state.judge if self._state.judge.open else None  # it judges quotes only inside an open bracket
        if not (yield from self._cursor.take('"')):
            self._write_arguments((yield from self._value_text(judge)))
            return
        # The string's text is unescaped piece by piece into a second cursor, from which a second reader reads.
        decoded = Cursor()
        reading = self._read_decoded(decoded)
        faults: list[BrokenSyntaxError] = []  # the parser may call `add` from outside the readers, so it must not raise

        def add(json_text: str) -> None:
            if not faults:
                decoded.append(json.loads(f'"{json_text}"'))
                try:
                    next(reading, None)
                except BrokenSyntaxError as error:
                    faults.append(error)

        yield from ValueReader(self._cursor, add, JSON, judge=judge).rest_of_string('"')
        decoded.ended = True
        add("")  # resumes the second reader, so that it sees the end
        if faults:
            raise AmbiguousTextError(f"in the string that holds the arguments, {faults[0].cause}")

    def _read_decoded(self, decoded: Cursor) -> Reading[None]:
        if (yield from decoded.take_after_space("{", "null")) == "{":
            types, judge = self._builder.types_of(self._state.name), QuoteJudge(self._state.judge.ending)
            yield from ValueReader(decoded, self._builder.add_arguments, JSON, types, judge).members("}")
        yield from decoded.whitespace()
        if not (yield from decoded.at_end()):
            raise BrokenSyntaxError("expected one object and nothing else")

    def _write_arguments(self, text: str) -> None:
        """Emit arguments that were read whole: an object, or a string with one. Null or a blank string means none."""
        decoded = (json.loads(text).strip() or "null") if text.startswith('"') else text
        arguments = transcode(decoded, self._builder.types_of(self._state.name))
        if arguments and arguments.startswith("{"):
            self._builder.add_arguments(arguments[1:-1])  # the builder writes the outer braces
        elif arguments != "null":
            self._builder.add_arguments(text)
            raise BrokenSyntaxError("the arguments are not an object")

    def _value_text(self, judge: QuoteJudge | None = None) -> Reading[str]:
        parts: list[str] = []
        yield from ValueReader(self._cursor, parts.append, JSON, judge=judge).value()
        return "".join(parts)
