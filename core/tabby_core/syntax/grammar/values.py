"""Rules for the values of a JSON Schema, in one spelling, such as JSON or Python literals."""

from collections.abc import Callable
from typing import Any

import msgspec

from tabby_core.api import JSON, JsonObject, Spelling
from tabby_core.syntax.grammar import scalars
from tabby_core.syntax.grammar.branches import OPEN, SIBLINGS, Flattener
from tabby_core.syntax.grammar.exponents import scientific_numbers
from tabby_core.syntax.grammar.ordering import join_members
from tabby_core.syntax.grammar.patterns import pattern_without
from tabby_core.syntax.grammar.rules import ANY_TEXT, SPACE, Rules, either, literal, without
from tabby_core.syntax.parser.values import DECLARED_KEY, KEY_SEGMENT
from tabby_core.syntax.writer import write_key, write_value

MAX_COUNTED_ITEMS = 10_000
BRACES = ("{", ":", "}")

_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_KEY_LETTER = r"""[^\s\x00-\x1f:=,{}()<>"'\\]"""
_BARE_KEY = rf"(/{_KEY_LETTER}(( |{_KEY_LETTER}){{0,200}}{_KEY_LETTER})?/ & /[^\[\]].*/)"


class ValueRules:
    """Writes the rules for values into one grammar. Equal schemas share one rule."""

    def __init__(self, rules: Rules, spelling: Spelling, *, is_answer: bool = False, ordered: bool = False) -> None:
        """In an answer, whitespace is free within bounds. When ordered, properties come as the schema lists them."""
        self.rules = rules
        self.spelling = spelling
        self._is_answer = is_answer
        self.flattener = Flattener({}, strict=False)
        self.forbidden: list[str] = []  # what no quoted text may hold, where values stand between tags
        self.closing_tags: list[str] = []  # all that is forbidden begins with one of these
        self.loosens_impossible = False  # allow any value in place of one that is unsatisfiable or requires itself
        self._ordered = ordered
        self._quotes = ('"', "'") if spelling.python else ('"',)

    def value(self, schema: Any) -> str | None:
        """Return the rule for a schema's values. With `loosens_impossible`, an unusable schema allows any value."""
        flattener = self.flattener
        text = msgspec.json.encode(schema)
        # A reference means something else under another root, so such a schema is not shared between tools.
        root_id = id(flattener.root) if b"$ref" in text else 0
        key = (id(self), text, root_id, flattener.strict, self.loosens_impossible)
        rule = self.rules.recursive(key, lambda: map(self.branch, flattener.branches(schema)))
        if self.loosens_impossible and not self.rules.is_defined(rule) and not isinstance(schema, bool):
            return self.value(True)  # the schema `true` allows any value
        return rule

    def branch(self, branch: JsonObject) -> str | None:
        """Return the rule for the values of one branch. The last case covers an enum, a boolean and null."""
        match branch["type"]:
            case "string":
                return self._string(branch)
            case "integer" | "number":
                return self._number(branch)
            case "array":
                return self._array(branch)
            case "object":
                return self.object(branch, BRACES, bare_keys=self.spelling.bare_keys)
        return self.rules.terminal(either(self.constants_of(branch)))

    def constants_of(self, branch: JsonObject) -> list[str]:
        """Return a terminal for each value of an enum, a boolean or null, which takes every way to write it."""
        terminals = []
        for value in _ALL_VALUES.get(branch["type"]) or branch["enum"]:
            if type(value) in (int, float):  # `isinstance` would take a bool for an int
                terminals.append(scalars.equal_numbers(value))
            else:
                terminals.append(either(map(literal, self._spellings(value))))
        return terminals

    def raw_constants_of(self, branch: JsonObject) -> tuple[list[str], list[str]]:
        """Like `constants_of`, where strings have no quotes: return the strings, and terminals for the others."""
        if branch["type"] != "enum":
            return [], self.constants_of(branch)
        words = [value for value in branch["enum"] if isinstance(value, str)]
        others = [value for value in branch["enum"] if not isinstance(value, str)]
        return words, self.constants_of(branch | {"enum": others})

    def string_limits(self, branches: list[JsonObject]) -> list[JsonObject]:
        """Return the limits of each branch for strings that some string meets. {} stands for no limits."""
        limits = (scalars.string_keywords(branch, self.flattener) for branch in branches if branch["type"] == "string")
        return [keywords for keywords in limits if keywords is not None]

    def _spellings(self, value: str | bool | None) -> list[str]:
        """Return each way to write a constant. Python's spelling also takes JSON's keywords and single quotes."""
        texts = [write_value(value, self.spelling)]
        if self.spelling.python and not isinstance(value, str):
            texts.append(write_value(value, JSON))
        elif self.spelling.python and repr(value) == f"'{value}'":
            texts.append(repr(value))
        return texts

    def punctuation(self, mark: str, *, spaced: bool = False) -> str:
        """Return the terminal for a mark and the whitespace around it, so that no two lexemes compete for a space."""
        if self._is_answer:
            return self.rules.terminal(SPACE, literal(mark), "" if mark in ")]}" else SPACE)
        return self.rules.terminal(literal(mark), '" "?' if spaced and not self.spelling.compact else "")

    def object(
        self, branch: JsonObject, marks: tuple[str, str, str], *, bare_keys: bool, quoted: "ValueRules | None" = None
    ) -> str | None:
        """Return the rule for an object. `marks` are its opener, the mark between key and value, and its closer.

        With `quoted`, a value that is no string may also stand in raw quotes, spelled by those rules.
        """
        opener, assign_mark, closer = marks
        assign = self.punctuation(assign_mark, spaced=assign_mark == ":")
        declared = branch.get("properties", {})
        names_keys = declared or branch.get("required")
        free_keys = [_BARE_KEY] if bare_keys else []
        free_keys += self._quoted_keys(any_escape=not names_keys)
        # A template prints the key og:image bare, so a free key may go on after its first colon.
        may_have_segments = bare_keys and self.spelling.raw_quote and not any(":" in key for key in declared)
        segments = f"{self.rules.terminal(f'/{KEY_SEGMENT.pattern}:/')}*" if may_have_segments else ""

        def spell_key(key: str) -> list[str]:
            texts = [write_key(key, self.spelling, bare_keys)]
            # Written bare, `og:image` would hide the key `og`, because the greedy lexer never goes back.
            hides_another = ":" in key and key.partition(":")[0] in declared
            if bare_keys and key in declared and DECLARED_KEY.fullmatch(key) and not hides_another:
                texts.append(key)
            return texts + self._spellings(key)

        def member(key_terminal: str, key: str | None, schema: Any) -> str | None:
            value = self.value(schema)
            if not value:
                return None
            in_quotes = quoted.value(schema) if quoted and not self._may_be_string(schema) else None
            if in_quotes:
                quote = self.rules.terminal(literal(self.spelling.raw_quote))
                value = self.rules.rule([value], [quote, in_quotes, quote])
            return self.rules.rule([key_terminal, assign, segments if key is None else "", value])

        free_key = self._safe(either(free_keys))
        members = self.members(branch, member, spell_key, free_key, self.punctuation(",", spaced=True))
        return members and self.rules.rule([self.punctuation(opener), members, self.punctuation(closer)])

    def members(
        self,
        branch: JsonObject,
        member: Callable[[str, str | None, Any], str | None],
        spell_key: Callable[[str], list[str]],
        free_key: str,
        separator: str,
    ) -> str | None:
        """Return the rule for an object's members. If it lists its properties, it gets no others unless it says so.

        `member` makes the rule for one key and its value, from the key's terminal, the key (None if it is free) and the
        value's schema. `spell_key` gives the ways to write a named key, and `free_key` matches any key.
        """
        properties = branch.get("properties", {})
        extra_schema = branch.get("additionalProperties", OPEN in branch or not properties)
        # A required key that is no declared property has the schema of additional ones.
        required = dict.fromkeys(branch.get("required", ()), branch.get("additionalProperties", True))
        undeclared = required
        if extra_schema is False and "additionalProperties" not in branch:
            undeclared = branch.get(SIBLINGS, {}) | required
        properties = properties | {key: schema for key, schema in undeclared.items() if key not in properties}
        keys = {key: either(map(literal, spell_key(key))) for key in properties}
        members = []
        for key, schema in properties.items():
            if symbol := member(self.rules.terminal(keys[key]), key, schema):
                members.append((symbol, key in required))
            elif key in required and not self.loosens_impossible:
                self.flattener.blocked_by = key
                return None
        extra = None
        if extra_schema is not False:
            unnamed_key = self.rules.terminal(free_key, f"& ~{either(keys.values())}" if keys else "")
            extra = member(unnamed_key, None, extra_schema)
        strict = self.flattener.strict
        return join_members(self.rules, members, extra or "", separator, ordered=self._ordered, strict=strict)

    def _may_be_string(self, schema: Any) -> bool:
        return any(
            branch["type"] == "string" or any(isinstance(value, str) for value in branch.get("enum", ()))
            for branch in self.flattener.branches(schema)
        )

    def _quoted_keys(self, *, any_escape: bool) -> list[str]:
        r"""Return the terminals for free keys in quotes. A rare escape such as \u0061 could disguise a named key."""
        if self.spelling.raw_quote:
            quote = literal(self.spelling.raw_quote)
            return [f"({quote} {without(ANY_TEXT, [quote])} {quote})"]
        if any_escape:
            return [scalars.quoted_string(mark, {}) for mark in self._quotes]
        return [rf"/{mark}([^{mark}\\\x00-\x1f]|\\[{mark}\\nrt])*{mark}/" for mark in self._quotes]

    def _string(self, branch: JsonObject) -> str | None:
        keywords = scalars.string_keywords(branch, self.flattener)
        if keywords is None:
            return None
        rules = self.rules
        if self.spelling.raw_quote:
            quote = literal(self.spelling.raw_quote)
            return rules.terminal(quote, without(scalars.bare_text(keywords), [quote]), quote)
        if not keywords or (self.forbidden and "pattern" not in keywords):
            strings = (scalars.quoted_string(mark, keywords) for mark in self._quotes)
            return rules.terminal(self._safe(either(strings)))
        # Other limits are left to llguidance's JSON strings, which take escapes into account. Only a further pattern
        # can keep a closing tag out of such a string.
        tagless = {"allOf": [{"pattern": pattern_without(tag)} for tag in self.closing_tags]} if self.forbidden else {}
        may_escape = scalars.compiles("string", keywords | tagless)
        options = [[rules.schema(scalars.leaf("string", keywords | tagless))]] if may_escape else []
        # Add forms without escapes: in single quotes for Python, and in double quotes where that is needed.
        marks = ["'"] if self.spelling.python else []
        if tagless or not may_escape:  # llguidance's rule is too narrow, or missing
            marks.append('"')
        for mark in marks:
            unescaped = rf"({scalars.bare_text(keywords)} & /[^{mark}\\\x00-\x1f]*/)"
            options.append([rules.terminal(literal(mark), self._safe(unescaped), literal(mark))])
        return rules.rule(*options)

    def _safe(self, text: str) -> str:
        return without(text, self.forbidden) if self.forbidden else text

    def _number(self, branch: JsonObject) -> str | None:
        keywords = scalars.number_keywords(branch, self.flattener)
        if keywords is None:
            return None
        if keywords:  # llguidance compiles the bounds, but leaves out numbers with an exponent
            plain = self.rules.schema(scalars.leaf(branch["type"], keywords))
            scientific = scientific_numbers(keywords) if branch["type"] == "number" else ""
            return self.rules.rule([plain], [self.rules.terminal(scientific)]) if scientific else plain
        return self.rules.terminal(scalars.INTEGER if branch["type"] == "integer" else scalars.NUMBER)

    def _array(self, branch: JsonObject) -> str | None:
        items = self.items(branch, self.value, self.punctuation(",", spaced=True))
        return items and self.rules.rule([self.punctuation("["), items, self.punctuation("]")])

    def items(self, branch: JsonObject, value: Callable[[Any], str | None], comma: str) -> str | None:
        """Return the rule for an array's items, each of which has the rule that `value` makes."""
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        if least > MAX_COUNTED_ITEMS:
            self.flattener.slip(f"'minItems' is over {MAX_COUNTED_ITEMS}")
            least = 0
        if most is not None:
            most = min(most, MAX_COUNTED_ITEMS)
        fixed = [value(schema) for schema in branch.get("prefixItems", ())]
        item = value(branch.get("items", True))
        if None in fixed or item is None:
            possible = [*fixed, None].index(None)  # the array must end before the first item that has no valid value
            most = possible if most is None else min(most, possible)
        if most is not None and least > most:
            return None
        # The first items get a rule each, nested from the last one back, so that the array may end after any of them
        # once it has `least`. There is at least one, as the first item has no comma.
        firsts = [symbol for symbol in (fixed or [item])[:most] if symbol]
        following: list[str] = []
        if item and (most is None or most > len(firsts)):
            least_more = max(least - len(firsts), 0)
            most_more = "" if most is None else most - len(firsts)
            following = [f"({comma} {item}){{{least_more},{most_more}}}"]
        for index, symbol in reversed(list(enumerate(firsts))):
            options = [[comma if index else "", symbol, *following]]
            if index >= least:
                options.append([])  # the array may end before this item
            following = [self.rules.rule(*options)]
        return self.rules.rule(following)
