"""Adds to a tool's description those rules of its schema that the chat template does not print.

Some templates rewrite a schema in their own notation, which leaves out bounds, nested keys or whole unions. The grammar
would then force the model to follow rules that it never saw. To find out whether a rule is printed, this module changes
the rule and checks whether the prompt changes.

Words that begin with Q are made up, so that they cannot be in a prompt by chance.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import msgspec
from cachetools import LRUCache, cached

from tabby_core.api import JsonObject
from tabby_core.prompt.probe import NAME, QUESTION, Probe
from tabby_core.runtime.cache_scope import current_scope
from tabby_core.syntax.grammar.branches import BOUNDS, COUNTS
from tabby_core.syntax.grammar.scalars import FORMAT_PATTERNS
from tabby_core.syntax.verbatim_json import to_json

HEADING = "Rules for the parameters, as JSON Schema:"

_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")
_ROOT_KEYWORDS = ("anyOf", "oneOf", "allOf", "additionalProperties", "required")
_SAFE_INTEGER = 2**53 - 1  # JavaScript schema libraries give every integer this bound, so it is ignored
_MAX_DEPTH = 16

_LEAF = {"type": "string", "enum": ["Qchoice"], "pattern": "Q", "maxLength": 9}
_OBJECT = {"type": "object", "properties": {"Qkey": _LEAF, "Qcount": {"type": "integer", "minimum": 1}}}
_RICH_SCHEMA = {
    "type": "object",
    "properties": {"a": _LEAF, "b": {"type": "array", "items": _OBJECT}, "c": {"anyOf": [_OBJECT, {"const": 1}]}},
    "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
    "additionalProperties": {"type": "integer"},
}


@dataclass(frozen=True)
class _Rule:
    """One keyword at one place in a schema."""

    shape: Hashable  # the keywords and types on its path; a template treats rules of one shape alike
    changed: Callable[[], JsonObject]  # returns the whole schema, with another value for this keyword
    words: tuple[str, ...] = ()  # what the prompt must hold if the rule is printed


class HiddenRules:
    """Finds which schema rules one template leaves out. A `PromptBuilder` makes it, and worker threads share it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        by_shape = cached(LRUCache(4096), lambda _prompt, rule: (current_scope(), rule.shape), Lock())
        by_json = cached(LRUCache(4096), lambda schema: (current_scope(), msgspec.json.encode(schema)), Lock())
        self._is_printed = by_shape(self._changes_prompt)  # rendering is slow, so one rule speaks for all of its shape
        self._notes = by_json(self._note_on)
        # A template that prints every rule of this varied sample is trusted with all schemas.
        self._prints_all = not self._note_on(_RICH_SCHEMA)

    def shown(self, tool: JsonObject) -> JsonObject:
        """Return the tool, with the rules that the template would leave out added to its description."""
        function = tool["function"]
        note = "" if self._prints_all else self._notes(function["parameters"])
        description = "\n".join(filter(None, (function["description"], note)))
        return tool | {"function": function | {"description": description}} if note else tool

    def _note_on(self, schema: JsonObject) -> str:
        """Return the text that states the schema's hidden rules, or the empty string if it has none."""
        properties = schema.get("properties")
        properties = properties if isinstance(properties, dict) else {}
        # Each property is tested alone, and so is each keyword of the root, so that the note has only what is hidden.
        bare = {key: _without(part, "description", "title") for key, part in properties.items()}
        hidden: JsonObject = {}
        hidden_properties = {key: part for key, part in bare.items() if self._hides({"properties": {key: part}})}
        if hidden_properties:
            hidden["properties"] = hidden_properties
        keywords = list(_ROOT_KEYWORDS)
        if b'"$ref"' in msgspec.json.encode(schema):
            keywords += ["$defs", "definitions"]
        plain = {"properties": {key: {"type": "string"} for key in properties}}
        for keyword in keywords:
            if keyword in schema and self._hides(plain | {keyword: schema[keyword]}):
                hidden[keyword] = schema[keyword]
        return f"{HEADING} {to_json(hidden)}" if hidden else ""

    def _hides(self, keywords: JsonObject) -> bool:
        """Return whether the template leaves out any rule of an object that has these keywords."""
        schema = {"type": "object"} | keywords
        prompt = self._render(schema)
        if not prompt:  # the template fails, and then the server lists the tools itself
            return False
        for rule in _rules(schema, (), whole=lambda changed: changed):
            has_its_words = all(word in prompt or to_json(word)[1:-1] in prompt for word in rule.words)
            if not (has_its_words and self._is_printed(prompt, rule)):
                return True
        return False

    def _changes_prompt(self, prompt: str, rule: _Rule) -> bool:
        return self._render(rule.changed()) != prompt

    def _render(self, schema: JsonObject) -> str:
        tool = {"type": "function", "function": {"name": NAME, "description": "", "parameters": schema}}
        return self._probe.render(QUESTION, tools=[tool])


def _rules(schema: Any, path: tuple[Hashable, ...], whole: Callable[[Any], JsonObject]) -> Iterator[_Rule]:
    """Yield each rule of the schema that a grammar enforces.

    `schema` may be part of a larger one. `whole` takes a changed copy of it, and returns the larger one with that copy.
    """
    if not isinstance(schema, dict) or len(path) > _MAX_DEPTH:
        return
    # A template may print a keyword for one type and not for another, so the type is part of a rule's shape.
    context = (str(schema.get("type")), *sorted(schema.keys() & {"enum", "anyOf", "oneOf"}))
    for keyword, value in schema.items():
        shape = (*path, (context, keyword))

        def with_value(changed: Any, keyword: str = keyword) -> JsonObject:
            return whole(schema | {keyword: changed})

        other_value = _other_value(keyword, value)
        is_root_type = not path and keyword == "type"  # it is always "object", so it is no rule
        if other_value is not None and not is_root_type:
            yield _Rule(shape, partial(with_value, other_value), _allowed_strings(keyword, value))
        elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict) and value:
            yield _Rule(shape, partial(with_value, {"Qother": {"type": "string"}}), tuple(value))
            for key, part in value.items():
                yield from _rules(part, shape, partial(_in_map, with_value, value, key))
        elif keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
            for index, part in enumerate(value):
                yield from _rules(part, shape, partial(_in_list, with_value, value, index))
        elif keyword in ("items", "additionalProperties"):
            yield from _rules(value, shape, with_value)


def _allowed_strings(keyword: str, value: Any) -> tuple[str, ...]:
    """Return the strings that an `enum` or a `const` allows. Any other keyword has none."""
    if keyword == "enum":
        return tuple(member for member in value if isinstance(member, str))
    if keyword == "const" and isinstance(value, str):
        return (value,)
    return ()


def _in_map(whole: Callable[[Any], JsonObject], parts: JsonObject, key: str, changed: Any) -> JsonObject:
    return whole(parts | {key: changed})


def _in_list(whole: Callable[[Any], JsonObject], parts: list[Any], index: int, changed: Any) -> JsonObject:
    return whole([*parts[:index], changed, *parts[index + 1 :]])


def _other_value(keyword: str, value: Any) -> Any:
    """Return a different value for a keyword that is a rule by itself, or None for any other keyword."""
    match keyword, value:
        case "type", str():
            return "string" if value == "boolean" else "boolean"
        case "type", [*names, last]:
            return [*names, _other_value("type", last)]
        case "enum", [_, *_]:
            return ["Qother"]
        case "required", [_, *_]:
            return []
        case (("const" | "pattern" | "$ref"), _):
            return "Qother"
        case "format", str() if value in FORMAT_PATTERNS:
            return "Qother"
        case _, int() | float() if keyword in (*BOUNDS, *COUNTS) and abs(value) < _SAFE_INTEGER:
            return value + 1
    return None


def _without(schema: Any, *keywords: str) -> Any:
    return {key: value for key, value in schema.items() if key not in keywords} if isinstance(schema, dict) else schema
