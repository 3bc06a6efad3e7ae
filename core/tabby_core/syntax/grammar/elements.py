"""Rules for arguments whose tags are named after their keys, such as `<port>Brest</port>`."""

from typing import Any

import msgspec

from tabby_core.api import Elements, JsonObject
from tabby_core.syntax.grammar import scalars
from tabby_core.syntax.grammar.rules import ANY_BYTES, GrammarError, either, in_class, literal, without
from tabby_core.syntax.grammar.values import ValueRules
from tabby_core.syntax.schema.types import ParameterTypes


class ElementRules:
    """Writes the rules for a call's arguments. A string and its closing tag are one lexeme, as the lexer is greedy."""

    def __init__(self, values: ValueRules, tags: Elements) -> None:
        self._values = values
        self._rules = values.rules
        self._tags = tags
        self._opening_start, self._opening_end = tags.open  # such as < and >
        self._closing_start, self._closing_end = tags.close  # such as </ and >
        self._slash = self._closing_start[-1]  # the letter that tells a closing tag from an opening one
        key_ends = self._opening_end[0] + self._closing_end[0]
        # A key of the model's choice. It cannot hold a tag's end, or begin with a space or the / of a closing tag.
        self._free_key = rf"/[^\s\x00-\x1f{in_class(key_ends + self._slash)}][^\x00-\x1f{in_class(key_ends)}]*/"
        self._declared: set[str] = set()  # the keys of the tool at hand
        # No string inside a JSON value may hold a closing tag.
        values.forbidden = [literal(self._closing_start)]
        values.closing_tags = [self._closing_start]

    def object(self, branch: JsonObject) -> str | None:
        self._declared = ParameterTypes(self._values.flattener.root).all_keys
        return self._members(branch, literal(self._tags.gap) if self._tags.gap else "")

    def _members(self, branch: JsonObject, gap: str) -> str | None:
        """Return the rule for an object's elements, each with the whitespace `gap` after it."""
        tags = self._tags

        def member(opening_tag: str, key: str | None, schema: Any) -> str | None:
            if key is not None and not self._may_name_a_tag(key):
                if key in branch.get("required", ()) and not self._values.loosens_impossible:
                    raise GrammarError(f"the name of its property {key!r} cannot stand in this format's tags")
                return None
            content = self._content(schema, key)
            if content is None and self._values.loosens_impossible and schema is not False:
                content = self._content(schema=True, key=key)  # the schema `true` allows any value
            return content and self._rules.rule([opening_tag, content, gap])

        free_tag = f"({literal(self._opening_start)} {self._free_key} {literal(self._opening_end)})"
        return self._values.members(branch, member, lambda key: [key.join(tags.open)], free_tag, separator="")

    def _may_name_a_tag(self, key: str) -> bool:
        looks_like_closer = key.join(self._tags.open).startswith(self._closing_start)
        return not (looks_like_closer or any(stop in key for stop in (self._opening_end, self._closing_end, "\n")))

    def _content(self, schema: Any, key: str | None) -> str | None:
        """Return the rule for what follows an opening tag, up to and including the closing tag."""
        tags, rules, values = self._tags, self._rules, self._values
        before, after = map(literal, tags.close)
        closer = f"{before} {self._free_key} {after}" if key is None else literal(key.join(tags.close))
        branches = values.flattener.branches(schema)
        strings = values.string_limits(branches)
        allows_any_string = {} in strings
        # `rivals` are the texts that no string may be: those that begin as a child, number, array or object does. The
        # lexer is greedy, and would otherwise never leave the string for the first lexeme of such a value.
        child = rf"(/\s*/ {literal(self._opening_start)} /[^{in_class(self._slash)}]/ {ANY_BYTES})"
        rivals = [child] if tags.item else []
        options = []
        for branch in branches:
            type_ = branch["type"]
            if type_ in ("array", "object") and tags.item:
                if children := self._children(branch):
                    options.append([children, rules.terminal(closer)])
            elif type_ == "string" or allows_any_string:
                continue  # strings get their rules below, and one without limits also spells the other values
            elif type_ in ("enum", "boolean", "null"):
                words, terminals = values.raw_constants_of(branch)
                options.append([rules.terminal(either([*map(literal, words), *terminals]), closer)])
            elif symbol := values.branch(branch):
                options.append([symbol, rules.terminal(closer)])
                is_number = type_ in ("integer", "number")
                start = f"/[-0-9][-+0-9.eE]*/ {literal(self._closing_start[0])}" if is_number else r"/[\[{]/"
                rivals.append(f"({start} {ANY_BYTES})")
        # The parser ends a declared key's value only at its own closing tag.
        ending = closer if key in self._declared else before
        exclusion = f" & ~{either(rivals)}" if rivals else ""
        for keywords in strings:
            text = without(scalars.bare_text(keywords), [ending])
            options.append([rules.terminal(f"(({text} {closer}){exclusion})")])
        return rules.rule(*options) if options else None

    def _children(self, branch: JsonObject) -> str | None:
        """Return the rule for the child elements of an array or an object. Equal branches share one rule."""
        values = self._values
        item_tag = literal(self._tags.item.join(self._tags.open))

        def item(schema: Any) -> str | None:
            content = self._content(schema, self._tags.item)
            return content and self._rules.rule([self._rules.terminal(item_tag), content])

        def children() -> str | None:
            return self._members(branch, gap="") if branch["type"] == "object" else values.items(branch, item, comma="")

        key = (id(self), msgspec.json.encode(branch), id(values.flattener.root), values.loosens_impossible)
        return self._rules.recursive(key, lambda: [children()])
