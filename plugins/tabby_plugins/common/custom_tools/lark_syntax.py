"""Parses the subset of Lark's syntax that a custom tool's grammar may use, into a tree for each rule."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

# The first line is what is skipped: spaces, comments, and line breaks before a blank line or a `|` or after a `\`.
_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#)[^\n]* | \n(?=[ \t\r]*[\n|]) | \\\n
      | (?P<token> "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\]|\\.)+/[imslux]* | %?\w+ | -> | \.\. | \{[\d,\s]+\} | (?s:.) )""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_]\w*")
_INTEGER = "[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_NUMBER = f"(?:{_FLOAT}|{_INTEGER})"
# The terminals that `%import common.NAME` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INTEGER,
    "SIGNED_INT": f"[+-]?{_INTEGER}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


class LarkError(Exception):
    """A grammar is not valid, or uses something that cannot be enforced."""


@dataclass(frozen=True)
class RuleItem:
    """One element in an alternative of a rule. Exactly one of `regex`, `name` (of a rule) and `group` is set."""

    regex: str = ""
    name: str = ""
    group: "Options" = ()
    repeat: str = ""  # a regular expression's quantifier, such as "*" or "{2,3}"


Options = tuple[tuple[RuleItem, ...], ...]


class LarkGrammar:
    """A parsed grammar: its rules and terminals by name, and the text that `%ignore` allows between terminals."""

    def __init__(self, source: str) -> None:
        self.rules: dict[str, Options] = {}
        self.ignored: Options = ()
        self._tokens = deque(_tokens_in(source))
        while self._tokens:
            self._statement()
            self._expect("\n")

    def _statement(self) -> None:
        """Read one line: a directive, or a definition such as `name: a b | c`. Its line break is left."""
        if self._tokens[0] == "\n":
            return
        if self._take("%ignore"):
            self.ignored += self._options()
        elif self._take("%import"):
            self._import()
        else:
            self._take("?", "!")  # these prefixes only shape Lark's tree
            name = self._name()
            if self._take("."):  # a priority, which does not change what is valid
                self._take("-")
                self._next()
            self._expect(":")
            self.rules[name] = self._options()

    def _import(self) -> None:
        """Read what follows `%import`: `common.INT`, `common.INT -> NUMBER` or `common (INT, WS)`."""
        self._expect("common")
        is_list = self._take("(")
        self._take(".")
        while True:
            name = self._name()
            if name not in _COMMON:
                raise LarkError(f"common.{name} is not known")
            alias = self._name() if self._take("->") else name
            self.rules[alias] = ((RuleItem(regex=_COMMON[name]),),)  # one option of one item
            if not (is_list and self._take(",")):
                break
        if is_list:
            self._expect(")")

    def _options(self) -> Options:
        """Read alternatives such as `a b | c`, up to the end of the line or of the enclosing group."""
        options: list[list[RuleItem]] = [[]]
        while self._tokens[0] not in ("\n", ")", "]"):
            if self._take("|"):
                options.append([])
            elif self._take("->"):
                self._name()  # an alias, which only names a node of Lark's tree
            else:
                atom = self._atom()
                repeat = self._repeat()
                options[-1].append(RuleItem(group=((atom,),), repeat=repeat) if repeat else atom)
        return tuple(map(tuple, options))

    def _atom(self) -> RuleItem:
        """Read `(group)`, `[optional group]`, `/regex/flags`, `"text"`, `"text"i`, the range `"a".."z"`, or a name."""
        if opener := self._take("(", "["):
            group = self._options()
            self._expect(")" if opener == "(" else "]")
            return RuleItem(group=group, repeat="?" if opener == "[" else "")
        token = self._tokens[0]
        if len(token) > 2 and token.startswith("/"):
            pattern, _, flags = self._next()[1:].rpartition("/")
            flags = re.sub("[lu]", "", flags)  # those for the locale and for Unicode are dropped
            return RuleItem(regex=f"(?{flags}:{pattern})")
        if len(token) > 1 and token.startswith('"'):
            text = self._string()
            if self._take(".."):
                return RuleItem(regex=f"[{text}-{self._string()}]")
            flags = "i" if token.endswith("i") else ""
            return RuleItem(regex=f"(?{flags}:{text})")
        return RuleItem(name=self._name())

    def _repeat(self) -> str:
        """Read a quantifier, such as `*`, `~2..3` or `{2,3}`. Return it as a regular expression has it, or ""."""
        if self._take("~"):
            least = self._next()
            most = self._next() if self._take("..") else least
            if not (least.isdecimal() and most.isdecimal()):
                raise LarkError("~ must be followed by a number")
            return f"{{{least},{most}}}"
        token = self._tokens[0]
        if len(token) > 1 and token.startswith("{"):
            return re.sub(r"\s", "", self._next()).replace("{,", "{0,")
        return self._take("?", "*", "+")

    def _string(self) -> str:
        """Read a string, and return a regular expression for it."""
        token = self._next().removesuffix("i")
        as_json = re.sub(r"\\x|\\.", _as_json_escape, token)
        try:
            text = str(json.loads(as_json, strict=False))
        except ValueError:
            raise LarkError(f"{token:.40} is not a valid string") from None
        # Other ASCII than letters and digits is written as a hex escape, which is safe inside [] too.
        return "".join(char if char.isalnum() or not char.isascii() else rf"\x{ord(char):02x}" for char in text)

    def _name(self) -> str:
        if not _NAME.fullmatch(self._tokens[0]):
            raise LarkError(f"found {self._tokens[0]!r:.40} where a name was expected")
        return self._next()

    def _next(self) -> str:
        if self._tokens[0] == "\n":
            raise LarkError("a line ends too early")
        return self._tokens.popleft()

    def _take(self, *tokens: str) -> str:
        """Consume and return the next token if it is one of these, and otherwise return ""."""
        return self._tokens.popleft() if self._tokens[0] in tokens else ""

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise LarkError(f"found {self._tokens[0]!r:.40} where {token!r} was expected")


def _tokens_in(source: str) -> Iterator[str]:
    for token in filter(None, (match["token"] for match in _TOKEN.finditer(source))):
        if token in ('"', "/"):  # to read on would search the same text for the closing one again and again
            raise LarkError(f"a {token} is not closed")
        yield token
    yield "\n"  # every statement ends with one


def _as_json_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == r"\x":
        return r"\u00"
    return escape if escape[-1] in '"\\fnrtu' else "\\" + escape  # Lark keeps the backslash of an escape not in JSON
