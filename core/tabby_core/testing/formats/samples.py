"""Generates random replies that are hard to parse, from odd characters and pieces of a format's own markers."""

import re
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import Any

from msgspec import Struct

from tabby_core.api import Elements, JsonObject, Parameters, Tool, ToolFormat
from tabby_core.syntax.literals import CDATA, all_markers, closers, lead_marker
from tabby_core.syntax.schema.types import type_of
from tabby_core.syntax.tags import THINK
from tabby_core.syntax.writer import WrittenCall, write_calls, write_preamble

FRAGMENTS = (
    *("a", "word", "é", "名前", "🙂", "\u2028", "\xa0", "\x00", "\x7f", " ", "  ", "\t", "\n", "\n\n", "\r\n"),
    *"\"'\\/<>{}[](),:=&#",
    *('"""', "'''", "\\n", "\\u00e9", "\\ud83d", "&amp;", "```", "</", "', '", '", "'),
    *("0", "42", "-1", "2.10", "1e5", "007"),
    *("true", "True", "null", "None", "none", "NaN", '{"a": 1}', "[1]", "f(a=1)"),
)
_NAMES = ("get_tide", "f", "web-search", "files.read", "mcp__git__log", "Class", "2fa", "self_test", "天気")
_KEYS = ("port", "name", "arguments", "id", "max-results", "from", "cost centre", "a.b", "$filter", "größe", "0")
_ODD_KEYS = ("ids[]", "ns:key", "a=b", "it's", "a<b", "a>b", 'a"b', "a\\b", "a,b", "(a)", "", " a", "a\nb")
_SCALARS = (0, 1, -7, 10**20, 0.5, -2.25, 3.0, 1e-07, 1e21, True, False, None)
_KINDS = ("string", "string", "string", "scalar", "scalar", "array", "object")  # a repeated one is likelier


class Sample(Struct):
    """One generated reply: its text, and the parts that the parser should find in it."""

    reasoning: str
    content: str
    calls: list[WrittenCall]
    tools: list[Tool]
    text: str  # the reasoning, content and calls as the model would write them

    def holds_any(self, markers: Sequence[str]) -> bool:
        return any(marker in text for call in self.calls for text in strings_in(call.arguments) for marker in markers)


class ExampleGenerator:
    """Makes random replies and texts for one format. The same seed gives the same examples."""

    def __init__(self, format_: ToolFormat, seed: int) -> None:
        self.random = Random(seed)
        self._format = format_
        self._markers = [*all_markers(format_), *(format_.reasoning or THINK), *format_.stop_strings]

    def text(self, most: int = 6) -> str:
        return "".join(self._fragment() for _ in range(self.random.randint(0, most)))

    def reply(self) -> Sample:
        """Return a reply with at least one call, and sometimes with reasoning and content."""
        format_, random = self._format, self.random
        names = random.sample(_NAMES, random.randint(1, 3) if format_.parallel else 1)
        calls = [WrittenCall(name, self._arguments()) for name in names]
        reasoning = random.choice(("", "Is 1 < 2?\nYes."))
        content = random.choice(("", "I'll look: [1] {x}."))
        if format_.at_start and not lead_marker(format_):
            content = ""  # no marker opens this format's calls, so one that follows text is read as text
        text = self._reasoning(reasoning) + write_preamble(format_, content) + write_calls(format_, calls)
        return Sample(reasoning, content, calls, [tool_for(call) for call in calls], text)

    def mutated(self, text: str) -> str:
        """Return the text with a few parts removed, doubled or replaced. About half of the edits hit a marker."""
        for _ in range(self.random.randint(1, 3)):
            marker_spans = [match.span() for marker in self._markers for match in re.finditer(re.escape(marker), text)]
            start = self.random.randint(0, len(text))
            end = start + self.random.randint(0, 8)
            if marker_spans and self.random.random() < 0.5:
                start, end = self.random.choice(marker_spans)
            old = text[start:end]
            new = self._fragment()
            text = text[:start] + self.random.choice(("", old * 2, new, new + old, old + new)) + text[end:]
        return text

    def chunkings(self, text: str) -> list[list[str]]:
        cuts = sorted(self.random.choices(range(len(text) + 1), k=len(text) // 5))
        return [list(text), [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]]

    def _fragment(self) -> str:
        if self.random.random() < 0.65:
            return self.random.choice(FRAGMENTS)
        marker = self.random.choice(self._markers)
        return marker if self.random.random() < 0.7 else marker[: self.random.randint(1, len(marker))]

    def _reasoning(self, text: str) -> str:
        if not text:
            return ""
        if messages := self._format.messages:
            return messages.reasoning + messages.body + text + messages.end + messages.start
        opener, closer = self._format.reasoning or THINK
        return f"{opener}\n{text}\n{closer}"

    def _arguments(self) -> JsonObject:
        while True:
            arguments = self._object(0)
            if not any(is_ambiguous(self._format, key, value) for key, value in arguments.items()):
                return arguments

    def _object(self, depth: int) -> JsonObject:
        keys = self.random.sample((*_KEYS, *_KEYS, *_ODD_KEYS), self.random.randint(0, 3))
        return {key: self._value(depth + 1) for key in keys}

    def _value(self, depth: int) -> Any:
        kind = self.random.choice(_KINDS if depth < 3 else ("string", "scalar"))
        if kind == "array":
            return [self._value(depth + 1) for _ in range(self.random.randint(0, 3))]
        if kind == "object":
            return self._object(depth)
        return self.text() if kind == "string" else self.random.choice(_SCALARS)


def is_ambiguous(format_: ToolFormat, key: str, value: Any) -> bool:
    """Return whether the format cannot write this argument in a way that reads back unchanged.

    Nothing between tags is escaped. So a key cannot contain its closing tag, and a value cannot contain a closing tag
    followed by a tag that may come next.
    """
    tags = format_.call.body
    if isinstance(tags, Elements):
        return _is_ambiguous_element(tags, key, value)
    if not isinstance(tags, Parameters):  # `Parameters` look like <key>city</key><value>Oslo</value>
        return False
    key_opener, key_closer = tags.key
    _, value_closer = tags.value
    _, cdata_closer = CDATA
    if tags.cdata and isinstance(value, str) and cdata_closer in value:
        return True
    if key_closer.strip() in key or "\n" in key or key != key.strip():
        return True
    call_closer, wrapper_closer = closers(format_)
    endings = [(value_closer, key_opener), (value_closer, call_closer), (call_closer, wrapper_closer)]
    patterns = [rf"{re.escape(first.strip())}\s*{re.escape(then.strip())}" for first, then in endings if then]
    return any(re.search(pattern, text) for text in strings_in(value) for pattern in patterns)


def _is_ambiguous_element(tags: Elements, key: str, value: Any) -> bool:
    """Judge an argument such as <city>Oslo</city>. With `tags.item`, objects and arrays are nested tags."""
    open_start, open_end = tags.open  # such as < and >
    close_start, _ = tags.close  # such as </
    if open_end in key or "\n" in key or (open_start + key + open_end).startswith(close_start):
        return True
    if isinstance(value, dict) and tags.item:
        return any(_is_ambiguous_element(tags, name, member) for name, member in value.items())
    if isinstance(value, list) and tags.item:
        is_mixed = len({repr(_schema_of(item)) for item in value}) > 1  # tags show no types, so one schema must do
        return is_mixed or any(_is_ambiguous_element(tags, tags.item, item) for item in value)
    # A string must not begin like a nested tag, nor hold a closing tag's start, even one that runs into the real tag.
    return any(
        close_start in text + close_start[:-1] or text.lstrip().startswith(open_start) for text in strings_in(value)
    )


def strings_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return strings_in(list(value.values()))
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def tool_for(call: WrittenCall) -> Tool:
    """Return a tool whose schema requires exactly this call's arguments, with their types."""
    return Tool(call.name, parameters=_schema_of(call.arguments))


def _schema_of(value: Any) -> JsonObject:
    if isinstance(value, dict):
        properties = {key: _schema_of(item) for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list) and value:
        return {"type": "array", "items": {"anyOf": list(map(_schema_of, value))}}
    return {"type": type_of(value)}
