"""Reads arguments whose tags are named after their keys, such as `<port>Brest</port>`, and writes them as JSON.

An argument that can only be a string is streamed. Any other is first read whole, as a tree of texts. Only the schema
can say whether a text such as `3` is a string or a number, and in a union that may depend on the neighbouring texts.
"""

import json
from collections.abc import Iterator
from json.encoder import encode_basestring as quoted
from typing import Any

from tabby_core.api import Elements, JsonObject, ToolFormat
from tabby_core.syntax.literals import closers
from tabby_core.syntax.markers import markers
from tabby_core.syntax.parser.cursor import Cursor, Reading, Sink, discard
from tabby_core.syntax.parser.earlier_values import EarlierValues
from tabby_core.syntax.parser.errors import BrokenSyntaxError
from tabby_core.syntax.parser.scalars import escaped, is_exact
from tabby_core.syntax.parser.values import transcode
from tabby_core.syntax.schema.types import ParameterTypes
from tabby_core.syntax.schema.validation import Validator, children

Node = str | list[tuple[str, "Node"]]  # an element's text, or its child elements with their keys

MAX_NESTING = 32


class ElementReader:
    """Reads the arguments of one call in an `Elements` format."""

    def __init__(self, cursor: Cursor, emit: Sink, format_: ToolFormat, types: ParameterTypes) -> None:
        tags = format_.call.body
        assert isinstance(tags, Elements)
        self._cursor = cursor
        self._earlier = EarlierValues(emit, types)
        self._emit = self._earlier.emit
        self._tags = tags
        self._types = types
        self._opening_tag_start, _ = tags.open
        self._closing_tag_start, _ = tags.close
        self._closers = closers(format_)

    def members(self) -> Reading[None]:
        """Read up to the call's closer, and emit the arguments as a JSON object without its braces."""
        separator = ""
        missing = set(self._types.required)
        while True:
            yield from self._cursor.whitespace()
            if (yield from self._cursor.peek(*self._closers)):
                return
            if (yield from self._cursor.at_end()) and not (self._cursor.cut_off or missing):
                return  # the model gave every required argument, and left out only the closers
            key = yield from self._opening_tag()
            missing.discard(key)
            self._emit(f"{separator}{quoted(key)}: ")
            separator = ", "
            if self._types.of(key) == {"string"}:
                self._emit('"')
                yield from self._text(key, lambda text: self._emit(escaped(text)))
                self._emit('"')
            else:
                node = yield from self._node(key, 0)
                schema = {"anyOf": self._types.typed_schemas(key) or [True]}
                value = _Decoder(self._types.root, self._tags.item).decode(node, schema)
                may_be_string = value != node and "string" in self._types.of(key)
                if isinstance(node, str) and may_be_string and self._earlier.demand_string(key, node, value):
                    value = node
                text = json.dumps(value, ensure_ascii=False)
                # `transcode` mends values whose type the schema does not allow, such as "12" for 12.
                self._emit(transcode(text, self._types, (key,)) or text)

    def _opening_tag(self) -> Reading[str]:
        """Consume a tag such as `<port>`, and return its key. A closing tag also begins with `<`, so is ruled out."""
        cursor = self._cursor
        before, after = self._tags.open
        parts: list[str] = []
        if (yield from cursor.peek(self._closing_tag_start)) or not (yield from cursor.take(before)):
            raise BrokenSyntaxError(f"expected {before}, which opens an argument")
        if (yield from cursor.until(markers(after, "\n"), parts.append)) != after:
            raise BrokenSyntaxError(f"the tag lacks its closing {after}")
        cursor.position += len(after)
        return "".join(parts)

    def _text(self, key: str, sink: Sink) -> Reading[None]:
        """Pass an element's text to the sink, and consume its closing tag."""
        cursor = self._cursor
        before, after = self._tags.close
        # Any closing tag ends an undeclared key's text, as a grammar cannot make the model repeat a key of its choice.
        closer = before + key + after if key in self._types.all_keys else before
        if not (yield from cursor.until(markers(closer), sink)):
            raise BrokenSyntaxError(f"the value of {key} lacks its closing tag")
        cursor.position += len(closer)
        if closer == before:  # skip the rest of the tag, whatever key it names
            if not (yield from cursor.until(markers(after), discard)):
                raise BrokenSyntaxError(f"the closing tag of {key} lacks its {after}")
            cursor.position += len(after)

    def _node(self, key: str, depth: int) -> Reading[Node]:
        """Read the inside of the element `key`, and its closing tag. Return its children, or else its text."""
        cursor = self._cursor
        if depth > MAX_NESTING:
            raise BrokenSyntaxError(f"elements nest more than {MAX_NESTING} deep")
        elements: list[tuple[str, Node]] = []
        while self._tags.item and (yield from self._child_follows()):  # only a format with an item tag nests
            yield from cursor.whitespace()
            child_key = yield from self._opening_tag()
            child = yield from self._node(child_key, depth + 1)
            elements.append((child_key, child))
        parts: list[str] = []
        yield from self._text(key, parts.append)
        return elements or "".join(parts)

    def _child_follows(self) -> Reading[bool]:
        """Return whether the next text is an opening tag, and not a closing tag or a value. Consume nothing."""
        cursor = self._cursor
        cursor.mark()
        yield from cursor.whitespace()
        tag_start = yield from cursor.peek(self._closing_tag_start, self._opening_tag_start)
        cursor.rewind()
        return tag_start == self._opening_tag_start


class _Decoder:
    """Turns a tree of texts into a JSON value: the first that fits the schema, or else the likeliest."""

    def __init__(self, root: JsonObject, item: str) -> None:
        self._validator = Validator(root)
        self._item = item  # the tag name of an array's items
        self._decoded: dict[tuple[int, int], Any] = {}  # a cache, as each branch of a union decodes the same children

    def decode(self, node: Node, schema: Any) -> Any:
        key = (id(node), id(schema))
        if key not in self._decoded:
            candidates = list(self._candidates(node, self._validator.branches(schema)))
            valid = (value for value in candidates if self._validator.fits(value, schema))
            self._decoded[key] = next(valid, candidates[0])
        return self._decoded[key]

    def _candidates(self, node: Node, branches: list[JsonObject]) -> Iterator[Any]:
        """Yield the node's value under each branch of its schema, and last as a plain array or object."""
        if isinstance(node, str):
            yield from _candidates_for_text(node)
            return
        for branch in (*branches, {"type": "array"}, {"type": "object"}):
            if branch["type"] == "array" and all(key == self._item for key, _ in node):
                items = [child for _, child in node]
                yield [self.decode(child, schema) for _, child, schema in children(items, branch)]
            elif branch["type"] == "object":
                yield {key: self.decode(child, schema) for key, child, schema in children(dict(node), branch)}


def _candidates_for_text(text: str) -> Iterator[Any]:
    """Yield each JSON value that the text could stand for, the likeliest first."""
    word = text.strip()
    literal = transcode(word) if word[:1] not in "\"'" else None  # quotes in an element are part of its string
    if literal and (is_exact(word) or word.startswith(("[", "{"))):
        yield json.loads(literal)
    yield text
    if literal:  # a loose spelling, such as TRUE or +1, is more likely a string
        yield json.loads(literal)
    if not word:
        yield from ([], {}, None)
