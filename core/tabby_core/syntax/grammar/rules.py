"""Collects the rules and terminals of one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from tabby_core.runtime.worker_task import checkpoint

MAX_RULES = 50_000
# llguidance works out a run of forced characters all at once, on the engine's thread and with no limit of its own.
MAX_FORCED_CHARACTERS = 10_000

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \t\r\n]{0,40}/"  # bounded, or a model can loop on it
SOME_SPACE = r"/[ \t\r\n]{1,40}/"
EMPTY = '""'

# A forbidden pattern ends with ANY_BYTES, and not with ANY_TEXT. The complement of ANY_TEXT is all invalid UTF-8, and
# the lexer runs out of fuel in proving that no text of a bounded length is among it.
ANY_BYTES = r"(~/[^\s\S]/)"


class GrammarError(Exception):
    """A schema or grammar is invalid, unsatisfiable or too large."""


class GrammarTooLargeError(GrammarError):
    """The grammar as a whole passes a limit, so loosening one value would not help."""


def literal(text: str) -> str:
    if len(text) > MAX_FORCED_CHARACTERS:
        raise GrammarError(f"it has a key or constant of more than {MAX_FORCED_CHARACTERS} characters")
    return json.dumps(text, ensure_ascii=False)


def in_class(letters: Iterable[str]) -> str:
    """Spell these letters for use between the brackets of a regular expression."""
    return "".join(rf"\x{ord(letter):02x}" if letter.isascii() else letter for letter in sorted(set(letters)))


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(options)) + ")"


def without(body: str, forbidden: Iterable[str]) -> str:
    """Return the terminal for text that matches `body` and holds none of these."""
    return f"({body} & ~({ANY_TEXT} {either(forbidden)} {ANY_BYTES}))"


class Rules:
    """The text of one Lark grammar, as it is being written."""

    def __init__(self, *, portable: bool = False) -> None:
        """A portable grammar has no parametric rules, which only llguidance knows."""
        self.portable = portable
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # the name that each definition already has
        self._count = 0
        self._needs: dict[str, list[Sequence[str]]] = {}  # the options of each rule, for `_check_finite`
        self._recursive: dict[Hashable, str | None] = {}

    def terminal(self, *parts: str) -> str:
        """Name a regular expression, which the lexer then matches as one."""
        body = " ".join(filter(None, parts))
        if body not in self._names:
            self._names[body] = self.reserve().upper()
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def schema(self, leaf: str) -> str:
        """Name a schema that llguidance compiles by itself."""
        if leaf not in self._names:
            self._names[leaf] = self.reserve()
            self._lines.append(f"{self._names[leaf]}: %json {leaf}")
        return self._names[leaf]

    def reserve(self) -> str:
        checkpoint()
        self._count += 1
        if self._count > MAX_RULES:
            raise GrammarTooLargeError(f"it needs more than {MAX_RULES} rules")
        return f"r{self._count}"

    def rule(self, *options: Sequence[str], name: str = "", needs: Sequence[str] | None = None) -> str:
        """Add a rule and return its name. Each option is a list of symbols.

        Pass rules that must occur as `[a, b]`, and not as `[f"{a} {b}"]`: `_check_finite` sees only whole items.
        It cannot read a parametric rule at all, so a rule that uses one lists the rules that must occur as `needs`.
        """
        option_texts = (" ".join(filter(None, option)) for option in options)
        body = " | ".join(text or EMPTY for text in option_texts)
        key = f"rule {body}"  # the prefix keeps it apart from a terminal with the same body
        # An identical rule is reused, because llguidance takes only 65,000 symbols and many tools share parameters.
        if not name and key in self._names:
            return self._names[key]
        name = name or self.reserve()
        self._names.setdefault(key, name)  # an earlier name stays, because `attempt` may take this rule out again
        self._needs[name] = list(options) if needs is None else [needs]
        self._lines.append(f"{name}: {body}")
        return name

    def recursive(self, key: Hashable, write_options: Callable[[], Iterable[str | None]]) -> str | None:
        """Return the one rule for this key, or None if it has no option. Its options may refer to the rule itself."""
        if key not in self._recursive:
            name = self._recursive[key] = self.reserve()
            options = [[symbol] for symbol in write_options() if symbol]
            self._recursive[key] = self.rule(*options, name=name) if options else None
        return self._recursive[key]

    def is_defined(self, name: str | None) -> bool:
        """Return whether this is a finished rule, and not one whose options are still being written."""
        return name in self._needs

    def parametric(self, name: str, options: Sequence[str]) -> None:
        """Define a reserved name as one of llguidance's rules that have a parameter."""
        self._lines.append(f"{name}::_: " + "\n  | ".join(options))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Check the rules that the block adds. If they or the block raise an error, take them out again."""
        lines_before = len(self._lines)
        names_before = len(self._names)
        needs_before = len(self._needs)
        try:
            yield
            added_newest_first = list(islice(reversed(self._needs.items()), len(self._needs) - needs_before))
            _check_finite(dict(reversed(added_newest_first)))
        except (GrammarError, RecursionError):
            del self._lines[lines_before:]
            self._names = dict(islice(self._names.items(), names_before))
            self._needs = dict(islice(self._needs.items(), needs_before))
            self._recursive.clear()
            raise

    def text(self, *start: str) -> str:
        self.rule(start, name="start")
        _check_finite(dict(self._needs))
        return "\n".join(self._lines) + "\n"


def _check_finite(endless: dict[str, list[Sequence[str]]]) -> None:
    """Raise `GrammarError` unless each rule has an option that comes to an end. This strikes those off `endless`."""
    while endless:
        before = len(endless)
        for name, options in list(endless.items()):
            checkpoint()
            if any(all(symbol not in endless for symbol in option) for option in options):
                del endless[name]
        if len(endless) == before:
            raise GrammarError("it requires itself without end, so no value satisfies it")
