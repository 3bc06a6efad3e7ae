"""Converts a custom tool's Lark grammar to a regular expression for the tool's input.

The model writes that input as a string inside a call, often with JSON's escapes, where only a regular expression can be
enforced. A rule that begins or ends with itself becomes a repetition. Any other recursion is expanded to the greatest
depth that keeps the expression small, so input that nests deeper cannot be generated.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tabby_plugins.common.custom_tools.lark_syntax import LarkError, LarkGrammar, RuleItem

MAX_GRAMMAR = 200_000  # characters
MAX_PATTERN = 50_000  # characters
MAX_NESTING = 8  # how often a rule may be expanded inside itself
_MAX_STEPS = 50_000  # how many lists of alternatives may be written for one pattern
_MAX_WRITTEN = 20_000_000  # characters, in all the parts that are written on the way to one pattern


class _TooLargeError(LarkError):
    """The pattern is over a limit at this nesting, and may fit at a lower one."""


def lark_to_pattern(source: str, deadline: float) -> str:
    """Return a regular expression for the grammar, or raise `LarkError`. `deadline` is a value of `thread_time`."""
    if len(source) > MAX_GRAMMAR:
        raise LarkError(f"it has over {MAX_GRAMMAR} characters")
    try:
        grammar = LarkGrammar(source)
        for nesting in range(MAX_NESTING, 0, -1):
            with suppress(_TooLargeError):
                return _PatternWriter(grammar, nesting, deadline).pattern()
    except RecursionError:
        raise LarkError("it nests too deeply") from None
    raise LarkError(f"it is too large: its pattern would have over {MAX_PATTERN} characters")


class _PatternWriter:
    """Writes the regular expression, and expands each rule at most `nesting` times inside itself.

    A method returns None if its part of the grammar can match no text within that limit. `within` has the names of the
    rules that are being expanded, outermost first. An option is one alternative of a rule.
    """

    def __init__(self, grammar: LarkGrammar, nesting: int, deadline: float) -> None:
        self._grammar = grammar
        self._nesting = nesting
        self._deadline = deadline
        self._steps = 0
        self._written = 0
        self._gap = ""  # the pattern for what `%ignore` allows between terminals

    def pattern(self) -> str:
        self._gap = self._any_number_of(self._grammar.ignored, ("IGNORED",))  # a name in capitals, as for a terminal
        start = self._rule("start", ())
        if start is None:
            raise LarkError("no text satisfies it")
        return f"^(?:{self._gap}{start})$"

    def _rule(self, name: str, within: tuple[str, ...]) -> str | None:
        if name not in self._grammar.rules:
            raise LarkError(f"it does not define {name!r:.60}")
        if within.count(name) > self._nesting:
            return None
        within = (*within, name)
        itself = (RuleItem(name=name),)
        # With `a: a "x" | "y" a | "z"`, `after` is "x", `before` is "y" and `core` is "z", which gives y*zx*.
        after, before, core = [], [], []
        for option in self._grammar.rules[name]:
            if option[:1] == itself:
                after.append(option[1:])
            elif option[-1:] == itself:
                before.append(option[:-1])
            else:
                core.append(option)
        core_pattern = self._options(core, within)
        prefix = self._any_number_of(before, within)
        suffix = self._any_number_of(after, within)
        return None if core_pattern is None else prefix + core_pattern + suffix

    def _any_number_of(self, options: Iterable[Sequence[RuleItem]], within: tuple[str, ...]) -> str:
        pattern = self._options(options, within)
        return f"{pattern}*" if pattern else ""

    def _options(self, options: Iterable[Sequence[RuleItem]], within: tuple[str, ...]) -> str | None:
        if time.thread_time() > self._deadline:
            raise LarkError("the request's grammars take too long to convert: send fewer or simpler ones")
        sequences = ([self._counted(self._item(item, within)) for item in option] for option in options)
        possible = ["".join(filter(None, sequence)) for sequence in sequences if None not in sequence]
        self._steps += 1
        if sum(map(len, possible)) > MAX_PATTERN or self._steps > _MAX_STEPS:
            raise _TooLargeError
        return f"(?:{'|'.join(possible)})" if possible else None

    def _counted(self, part: str | None) -> str | None:
        """Return the part, unless too much has been written. Parts can fill the memory before they are joined."""
        self._written += len(part or "")
        if self._written > _MAX_WRITTEN:
            raise _TooLargeError
        return part

    def _item(self, item: RuleItem, within: tuple[str, ...]) -> str | None:
        if item.group:
            if group := self._options(item.group, within):
                return group + item.repeat
            may_be_absent = item.repeat.startswith(("?", "*", "{0"))
            return "" if may_be_absent else None
        text = item.regex or self._rule(item.name, within)
        # Names in capitals are terminals. Ignored text may follow a terminal, but may not stand inside one.
        is_terminal = bool(item.regex) or item.name.isupper()
        is_inside_terminal = within[-1].isupper()
        return text + self._gap if text and is_terminal and not is_inside_terminal else text
