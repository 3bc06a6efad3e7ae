"""Finds the definitions in one source file with tree-sitter. A syntax error loses only the definitions around it."""

import re
from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

import tree_sitter
from msgspec import Struct

from tabby_plugins.code_search.languages import IndexedLanguage

MAX_BODY_LINES = 40
MAX_BODY_CHARACTERS = 2000
_MAX_SEARCHED_BYTES = 16_000  # of one definition
_MAX_LEAD_IN = 100  # the most bytes before a definition on its line, such as `export const`, that are included
_MAX_REMARK_LINES = 20
_CONTAINERS = ("class", "interface", "module")
_REMARK = re.compile(rb"\s*(?://|/\*|\*|#[ \[]|@)")  # comments, attributes and decorators
_ASIDES = ("comment", "attribute_declaration")  # the nodes that may follow the name in a declarator


class Definition(Struct, frozen=True):
    """One function, class or other definition in a file."""

    name: str
    kind: str
    owner: str  # the name of the enclosing definition, or ""
    body: str  # its source code, cut to the first lines if it is long
    searched: str  # the text that queries are matched against, including the comments above it
    remarks: str  # those comments


class _Match(NamedTuple):
    kind: str
    node: tree_sitter.Node
    name: str


def find_definitions(text: str, language: IndexedLanguage) -> Iterator[Definition]:
    """Yield a file's definitions in order, nested ones too."""
    source = text.encode()
    lines = source.split(b"\n")
    enclosing: list[_Match] = []  # the definitions that are open, outermost first
    for match in _matches(source, language):
        kind, node, name = match
        start, end = node.start_byte, node.end_byte
        row, column = node.start_point
        if column <= _MAX_LEAD_IN:
            start -= column
        while enclosing and enclosing[-1].node.end_byte < end:
            enclosing.pop()
        whole = source[start : min(end, start + _MAX_SEARCHED_BYTES)].decode(errors="ignore")
        body = _head(whole)
        remarks = _remarks_above(lines, row)
        # A class or module is matched only by its first lines, because its members are indexed separately.
        searched = remarks + (body if kind in _CONTAINERS else whole)
        owner = enclosing[-1].name if enclosing else ""
        yield Definition(name, kind, owner, body, searched, remarks)
        enclosing.append(match)


@cache
def _compiled(language: IndexedLanguage) -> tuple[tree_sitter.Language, tree_sitter.Query]:
    grammar = tree_sitter.Language(resolve_name(language.grammar)())
    return grammar, tree_sitter.Query(grammar, language.patterns)


def _matches(source: bytes, language: IndexedLanguage) -> list[_Match]:
    """Return the definitions in the order of the file. A pattern captures "name", and the definition as its kind."""
    grammar, query = _compiled(language)
    tree = tree_sitter.Parser(grammar).parse(source)
    matches = tree_sitter.QueryCursor(query).matches(tree.root_node)
    by_name: dict[int, _Match] = {}  # by the offset of the name
    for _pattern_index, captures in sorted(matches, key=lambda match: match[0]):  # the earliest pattern wins
        name_node = _innermost_name(captures.pop("name")[0])
        name = source[name_node.start_byte : name_node.end_byte].decode()
        if name_node.type == "operator_cast":  # such as `operator bool() const`, which has no node for its name
            name = name.partition("(")[0].rstrip()
        kind, nodes = captures.popitem()
        if name:  # tree-sitter inserts empty names to recover from an error
            by_name.setdefault(name_node.start_byte, _Match(kind, nodes[0], name))
    return sorted(by_name.values(), key=lambda match: match.node.start_byte)


def _innermost_name(node: tree_sitter.Node) -> tree_sitter.Node:
    """Reduce a declarator of C or C++, such as `*Shape::area(int)`, to its name `area`."""
    while node.type != "operator_cast":
        inner = node.child_by_field_name("declarator") or node.child_by_field_name("name")
        if inner is None and node.type.endswith("_declarator"):
            inner = next((child for child in reversed(node.named_children) if child.type not in _ASIDES), None)
        if inner is None:
            break
        node = inner
    return node


def _head(text: str) -> str:
    """Return the first lines of a definition, without their common indentation."""
    lines = text[:MAX_BODY_CHARACTERS].split("\n")
    if len(text) > MAX_BODY_CHARACTERS and len(lines) > 1:
        lines.pop()  # the cut fell inside this line
    indent = lines[0].removesuffix(lines[0].lstrip())
    return "\n".join([line.removeprefix(indent) for line in lines[:MAX_BODY_LINES]]).rstrip()


def _remarks_above(lines: list[bytes], row: int) -> str:
    """Return the comments, attributes and decorators directly above a line."""
    first = row
    while first > max(0, row - _MAX_REMARK_LINES) and _REMARK.match(lines[first - 1]):
        first -= 1
    return "".join(line[:MAX_BODY_CHARACTERS].decode(errors="ignore") + "\n" for line in lines[first:row])
