"""Adds to a tool's description those rules of its schema that the chat template does not print.

Some templates rewrite a schema in their own notation, which leaves out bounds, nested keys or whole unions. The grammar
would then force the model to follow rules that it never saw. To find out whether a rule is printed, this module changes
the rule and checks whether the prompt changes.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from cachetools import LRUCache

from tabby_core.api import JsonObject
from tabby_core.prompt.probe import NAME, QUESTION, Probe
from tabby_core.runtime.cache_scope import scoped_cache
from tabby_core.syntax.grammar.branches import BOUNDS, COUNTS
from tabby_core.syntax.grammar.scalars import FORMAT_PATTERNS
from tabby_core.syntax.schema.types import HOLD_A_MAP, Path, as_dict, subschemas
from tabby_core.syntax.verbatim_json import to_json

HEADING = "Rules for the parameters, as JSON Schema:"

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

    path: Path
    shape: Hashable  # the keywords and types on its path; a template treats rules of one shape alike
    other_value: Any  # that the keyword could have
    words: tuple[str, ...]  # what the prompt must hold if the rule is printed


class HiddenRules:
    """Finds which schema rules one template leaves out. A `PromptBuilder` makes it, and worker threads share it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        by_shape = scoped_cache(LRUCache(4096), key=lambda rule, _schema, _prompt: rule.shape)
        by_json = scoped_cache(LRUCache(4096), key=msgspec.json.encode)
        self._is_printed = by_shape(self._changes_prompt)  # rendering is slow, so one rule speaks for all of its shape
        self._notes = by_json(self._note_on)
        # A template that prints every rule of this varied sample is trusted with all schemas.
        self._prints_all = not self._note_on(_RICH_SCHEMA)

    def shown(self, tool: JsonObject) -> JsonObject:
        function = tool["function"]
        note = "" if self._prints_all else self._notes(function["parameters"])
        description = "\n".join(filter(None, (function["description"], note)))
        return tool | {"function": function | {"description": description}} if note else tool

    def _note_on(self, schema: JsonObject) -> str:
        """Return the text that states the schema's hidden rules, or the empty string if it has none."""
        properties = as_dict(schema.get("properties"))
        # Each property is tested alone, and so is each keyword of the root, so that the note has only what is hidden.
        bare = {key: _without(part, "description", "title") for key, part in properties.items()}
        hidden_properties = {key: part for key, part in bare.items() if self._hides({"properties": {key: part}})}
        hidden: JsonObject = {"properties": hidden_properties} if hidden_properties else {}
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
        for rule in _rules(schema):
            has_its_words = all(word in prompt or to_json(word)[1:-1] in prompt for word in rule.words)
            if not (has_its_words and self._is_printed(rule, schema, prompt)):
                return True
        return False

    def _changes_prompt(self, rule: _Rule, schema: JsonObject, prompt: str) -> bool:
        return self._render(with_value(schema, rule.path, rule.other_value)) != prompt

    def _render(self, schema: JsonObject) -> str:
        tool = {"type": "function", "function": {"name": NAME, "description": "", "parameters": schema}}
        return self._probe.render(QUESTION, tools=[tool])


def with_value(whole: Any, path: Path, value: Any) -> Any:
    """Return a copy of decoded JSON that has this value at this path."""
    if not path:
        return value
    changed = whole.copy()
    changed[path[0]] = with_value(whole[path[0]], path[1:], value)
    return changed


def _rules(schema: Any, outer_path: Path = (), outer_shape: tuple[Hashable, ...] = ()) -> Iterator[_Rule]:
    """Yield each rule that a grammar enforces in this schema, which may lie within a larger one."""
    if not isinstance(schema, dict) or len(outer_shape) > _MAX_DEPTH:
        return
    # A template may print a keyword for one type and not for another, so the type is part of a rule's shape.
    context = (str(schema.get("type")), *sorted(schema.keys() & {"enum", "anyOf", "oneOf"}))
    for keyword, value in schema.items():
        path = (*outer_path, keyword)
        shape = (*outer_shape, (context, keyword))
        other_value = _other_value(keyword, value)
        if other_value is not None and path != ("type",):  # the root's type is always "object", so it is no rule
            yield _Rule(path, shape, other_value, _allowed_strings(keyword, value))
        elif keyword in HOLD_A_MAP and isinstance(value, dict) and value:
            yield _Rule(path, shape, {"Qother": {"type": "string"}}, tuple(value))
        for steps, part in subschemas(keyword, value):
            yield from _rules(part, (*path, *steps), shape)


def _allowed_strings(keyword: str, value: Any) -> tuple[str, ...]:
    members = {"enum": value, "const": [value]}.get(keyword, ())
    return tuple(member for member in members if isinstance(member, str))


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
