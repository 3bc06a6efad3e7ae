"""Reads the Lark grammars that this package's parent writes, provided that they have no parametric rules."""

import json
import re
from collections import defaultdict, deque

from tabby_core.syntax.grammar.export.automata import unless_impossible
from tabby_core.syntax.grammar.export.expressions import (
    ANY_TEXT,
    NOTHING,
    Expression,
    Rule,
    Verbatim,
    choice,
    intersection,
    lexeme,
    literal,
    repeat,
    sequence,
)
from tabby_core.syntax.grammar.export.json_scalars import json_scalar
from tabby_core.syntax.grammar.export.regexes import regex

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)*/|\w+|\{\d+,\d*\}|\S')
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


def read_lark(source: str) -> Expression:
    return _Reader().read(source)


class _Reader:
    def __init__(self) -> None:
        self._rules: defaultdict[str, Rule] = defaultdict(Rule)
        self._terminals: dict[str, Expression] = {}  # each is defined before its first use
        self._impossible: set[str] = set()  # rules that nothing matches, which GBNF cannot express
        self._tokens: deque[str] = deque()
        self._in_terminal = False

    def read(self, source: str) -> Expression:
        for line in filter(None, source.split("\n")):
            name, _, body = line.partition(": ")
            if body.startswith("%json "):
                self._rules[name].body = Verbatim(body, json_scalar(json.loads(body.removeprefix("%json "))))
                continue
            self._tokens = deque([*_TOKEN.findall(body), ")"])  # the added ")" lets `_group` read the whole line
            self._in_terminal = name.isupper()  # in Lark, a name in capitals is a terminal
            if self._in_terminal:
                self._terminals[name] = self._group()
            elif (rule := self._group()) is NOTHING:
                self._impossible.add(name)
            else:
                self._rules[name].body = rule
        return self._rules["start"]

    def _group(self) -> Expression:
        """Read up to and including a closing bracket."""
        options = [self._intersection()]
        while self._tokens.popleft() == "|":
            options.append(self._intersection())
        return choice(*options)

    def _intersection(self) -> Expression:
        required = [self._sequence()]
        while self._tokens[0] == "&":
            self._tokens.popleft()
            required.append(self._sequence())
        return required[0] if len(required) == 1 else unless_impossible(intersection(*required))

    def _sequence(self) -> Expression:
        """Read atoms up to the next operator, each with its count if it has one, such as `?` or `{2,5}`."""
        parts = []
        while self._tokens[0] not in ("|", "&", ")"):
            part = self._atom()
            if self._tokens[0] in _COUNTS:
                part = repeat(part, *_COUNTS[self._tokens.popleft()])
            elif self._tokens[0].startswith("{"):
                least, most = self._tokens.popleft()[1:-1].split(",")
                part = repeat(part, int(least), int(most) if most else None)
            parts.append(part)
        return sequence(*parts)

    def _atom(self) -> Expression:
        """Read a group, a complement, a "literal", a /pattern/, or the name of a terminal or a rule."""
        token = self._tokens.popleft()
        if token == "(":
            return self._group()
        if token == "~":
            return intersection(ANY_TEXT, excluded=self._atom())
        if token[0] == '"':
            regular = literal(json.loads(token))
        elif token[0] == "/":
            regular = regex(token[1:-1])
        elif token.isupper():
            regular = self._terminals[token]
        else:
            return NOTHING if token in self._impossible else self._rules[token]
        return regular if self._in_terminal else lexeme(regular)  # in a rule, each of these is a lexeme of its own
