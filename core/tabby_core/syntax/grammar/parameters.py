"""Rules for arguments between tags, such as `<parameter=port>Brest</parameter>`.

A string is raw there, with no quotes or escapes. So it must hold nothing that the parser would take for its end, and
must not look like a value of another type, unless the format has a `json_opener` to mark such values.
"""

from collections.abc import Callable
from typing import Any

from tabby_core.api import JsonObject, Parameters, ToolFormat
from tabby_core.syntax.grammar import scalars
from tabby_core.syntax.grammar.branches import BOUNDS
from tabby_core.syntax.grammar.rules import ANY_BYTES, GrammarError, either, in_class, literal, without
from tabby_core.syntax.grammar.values import ValueRules
from tabby_core.syntax.literals import CDATA, closers, first_marker, json_openers, wrapper_of
from tabby_core.syntax.parser.earlier_values import EarlierValues
from tabby_core.syntax.parser.parameters import key_endings
from tabby_core.syntax.parser.raw_value import RawValue
from tabby_core.syntax.parser.scalars import EXACT_KEYWORDS
from tabby_core.syntax.schema.types import ParameterTypes, type_of

_BLANK = r"/\s*/"
_LAYOUT = r"/[ \t\r\n]*/"
_OPENINGS = {"integer": "/[-0-9]/", "number": "/[-0-9]/", "array": '"["', "object": '"{"'}
_SCALARS = ("integer", "number", "boolean", "null")


class ParameterRules:
    """Writes the rules for a call's arguments, in a format that puts each value between tags."""

    def __init__(self, values: ValueRules, format_: ToolFormat, marker: Callable[[str], str]) -> None:
        tags = format_.call.body
        assert isinstance(tags, Parameters)
        call_closer, wrapper_closer = closers(format_)
        self._values = values
        self._rules = values.rules
        self._tags = tags
        self._marker = marker
        self._key_opener, self._key_closer = tags.key
        self._value_opener, self._value_closer = tags.value
        self._closer = literal(self._value_closer.strip())
        self._frame = literal(tags.frame) if tags.frame else ""
        self._framed_closer = f"{self._frame} {self._closer}".strip()
        block_endings = [f"{literal(call_closer)} {_LAYOUT} {literal(wrapper_closer)}"] if wrapper_closer else []
        self._endings = [self._closer, *block_endings]  # what a raw string must not hold
        openers = (self._key_opener.strip(), first_marker(format_.call.head), first_marker(wrapper_of(format_).open))
        after_value = either(literal(tag) for tag in (*openers, call_closer, wrapper_closer) if tag)
        # A quoted string inside a value must not hold what the parser would take for the value's end.
        values.forbidden = [f"{self._closer} {_LAYOUT} {after_value}", *block_endings]
        values.closing_tags = [self._value_closer.strip()]
        if wrapper_closer:
            values.closing_tags.append(call_closer)
        after_key = (self._key_closer + self._value_opener).strip()[0]  # the first letter after a key, such as >
        key_stop = in_class(after_key)  # a key of the model's choice cannot hold it, or the greedy lexer would run on
        edge = rf"[^\s\x00-\x1f{key_stop}]"  # a key's first and last letter
        free_key = rf"/{edge}([^\x00-\x1f{key_stop}]*{edge})?/"
        # The letter after the key could complete a tag, so the key may not hold the part of a tag before that letter.
        endings = (ending.partition(after_key)[0] or ending for ending in key_endings(tags))
        self._free_key = without(free_key, map(literal, endings))

    def object(self, branch: JsonObject) -> str | None:
        types = ParameterTypes(self._values.flattener.root)
        tags, marker = self._tags, self._marker
        gap = self._rules.rule([literal(tags.gap)], []) if tags.gap else ""
        # A value's rule ends with its closing tag, without the whitespace that the format puts after that tag.
        space_after_closer = self._value_closer.removeprefix(self._value_closer.rstrip())

        def member(key_terminal: str, key: str | None, schema: Any) -> str | None:
            name = key or ""  # a key of the model's choice has no name in the schema
            if name and (name != name.strip() or any(ending in name for ending in key_endings(tags))):
                if name in branch.get("required", ()) and not self._values.loosens_impossible:
                    raise GrammarError(f"the name of its property {name!r} cannot stand between this format's tags")
                return None
            value = self._value(schema, types, name)
            if value is None and self._values.loosens_impossible and schema is not False:
                value = self._value(True, types, name)  # the schema `true` allows any value
            tagged_key = [marker(self._key_opener), key_terminal, literal(self._key_closer)]
            return value and self._rules.rule([*tagged_key, gap, value, marker(space_after_closer), gap])

        return self._values.members(branch, member, spell_key=lambda key: [key], free_key=self._free_key, separator="")

    def _value(self, schema: Any, types: ParameterTypes, key: str) -> str | None:
        """Return the rule for a value, from its opening tag to its closing tag."""
        tags, rules, values = self._tags, self._rules, self._values
        branches = values.flattener.branches(schema)
        strings = values.string_limits(branches)
        others = [branch for branch in branches if branch["type"] != "string"]
        # A string must not look like a value of these types, as the parser would read it as one. Where the parser knows
        # the property's one schema, it takes for a string whatever is not valid otherwise.
        read_as: frozenset[str] = frozenset()
        if not tags.json_opener and types.only_schema(key) is None:
            read_as = types.of(key)
        allows_any_string = {} in strings
        if allows_any_string and not tags.json_opener:
            # The string's rule can spell the other values too. A branch keeps a rule of its own only if it has limits,
            # and the parser would read a text outside them as that type all the same.
            limited = [branch for branch in others if not _takes_any(branch)] if read_as else []
            read_as &= {type_ for branch in limited for type_ in _types_of(branch)}
            others = [branch for branch in limited if _types_of(branch) != ["string"]]

        # `texts` gets the ways to write a string, and `literals` those of other values, whose opener may differ.
        rivals = [] if tags.json_opener else list(filter(None, map(self._start_of, others)))
        texts = [self._string(keywords, read_as, rivals) for keywords in strings]
        texts += [text for keywords in strings for text in self._in_cdata(scalars.bare_text(keywords))]
        literals: list[tuple[JsonObject, list[str]]] = []
        for branch in others:
            if branch["type"] in ("enum", "boolean", "null"):
                words, terminals = values.raw_constants_of(branch)
                words = [word for word in words if tags.json_opener or _stays_text(word, types, key)]
                if words:
                    any_word = either(map(literal, words))
                    texts += [self._framed(any_word), *self._in_cdata(any_word)]
                if terminals:
                    literals.append((branch, [self._framed(either(terminals))]))
            elif symbol := values.branch(branch):
                literals.append((branch, [self._frame, symbol, rules.terminal(self._framed_closer)]))
        options = [[self._marker(self._value_opener), text] for text in texts]
        options += [[self._opener_of(branch), *symbols] for branch, symbols in literals]
        return rules.rule(*options) if options else None

    def _opener_of(self, branch: JsonObject) -> str:
        """Return the opener of a value that is no string."""
        openers = json_openers(self._tags)
        if not openers:
            return self._marker(self._value_opener)
        # An integer may be marked as a number too.
        types = [type_.replace("integer", "number") for type_ in _types_of(branch)] + _types_of(branch)
        return either(self._marker(openers[type_]) for type_ in types if type_ in openers)

    def _framed(self, body: str) -> str:
        return f"{self._frame} {self._rules.terminal(body, self._framed_closer)}"

    def _in_cdata(self, text: str) -> list[str]:
        opener, closer = map(literal, CDATA)
        return [self._framed(f"{opener} {without(text, [closer])} {closer}")] if self._tags.cdata else []

    def _start_of(self, branch: JsonObject) -> str:
        """Return a pattern for how this branch's values begin, which no string may begin with, or the empty string.

        Such a value is several lexemes. If a string could go on there, the greedy lexer would never take the first.
        Both kinds of quote count, since models also write Python's. After `[`, a letter counts only if an item can
        start with it, so that text such as `[todo]` stays a string.
        """
        match branch["type"]:
            case "integer" | "number":  # the whole number, and the first letter after it
                after_number = self._tags.frame + self._value_closer.strip()
                return f"/[-0-9][-+0-9.eE]*/ {literal(after_number[0])}"
            case "object":
                return r"""/\{\s*["'}]/"""
            case "array":
                any_item = {"anyOf": [*branch.get("prefixItems", ()), branch.get("items", True)]}
                types = {type_ for item in self._values.flattener.branches(any_item) for type_ in _types_of(item)}
                words = "tfnTFN" if types & {"boolean", "null"} else ""  # the first letters of true, False, null...
                return rf"""/\[\s*[-0-9"'\[\]{{{words}]/"""
        return ""

    def _string(self, keywords: JsonObject, read_as: frozenset[str], rivals: list[str]) -> str:
        """Return a raw string that does not look like a value of the types `read_as`, or begin like one of `rivals`."""
        body = without(scalars.bare_text(keywords), self._endings)
        if self._tags.cdata:  # a string that begins with CDATA's opener is left to `_in_cdata`
            body = f"({body} & ~({literal(CDATA[0])} {ANY_BYTES}))"
        mistakable = [f"{_OPENINGS[type_]} {ANY_BYTES}" for type_ in sorted(read_as & _OPENINGS.keys())]
        mistakable += [f"{start} {ANY_BYTES}" for start in rivals]
        for type_ in sorted(read_as):
            mistakable += [f"{literal(word)} {_BLANK}" for word in EXACT_KEYWORDS.get(type_, ())]
        if mistakable:
            body = f"({body} & ~({_BLANK} {either(mistakable)}))"
        return self._framed(body)


def _stays_text(word: str, types: ParameterTypes, key: str) -> bool:
    """Return whether the parser reads this raw text as a string. For 3 it does not, if a number is allowed."""
    written: list[str] = []
    value = RawValue(EarlierValues(written.append, types), types, key)
    value.add(word)
    value.close()
    return written[0].startswith('"')


def _takes_any(branch: JsonObject) -> bool:
    return branch.keys() == {"type"} or (branch["type"] in _SCALARS and branch.keys().isdisjoint(BOUNDS))


def _types_of(branch: JsonObject) -> list[str]:
    return [branch["type"]] if branch["type"] != "enum" else sorted(set(map(type_of, branch["enum"])))
