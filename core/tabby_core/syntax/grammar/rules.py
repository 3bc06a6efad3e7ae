"""Collects the rules and terminals of one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from tabby_core.runtime.worker_task import checkpoint

MAX_RULES = 50_000
# llguidance works out a run of forced characters all at once, on the engine's thread and with no limit of its own.
MAX_FORCED_CHARACTERS = 10_000

_PARAMETER_BITS = 64  # llguidance lets a rule carry this much state
_COUNTER_BITS = 16
_TRACKED_MEMBERS = 4

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \t\r\n]{0,40}/"  # bounded, or a model can loop on it
SOME_SPACE = r"/[ \t\r\n]{1,40}/"
_EMPTY = '""'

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
        self._portable = portable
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

    def rule(self, *options: Sequence[str], name: str = "") -> str:
        """Add a rule and return its name. Each option is a list of symbols.

        Pass rules that must occur as `[a, b]`, and not as `[f"{a} {b}"]`: `_check_finite` sees only whole items.
        """
        option_texts = (" ".join(filter(None, option)) for option in options)
        body = " | ".join(text or _EMPTY for text in option_texts)
        key = f"rule {body}"  # the prefix keeps it apart from a terminal with the same body
        # An identical rule is reused, because llguidance takes only 65,000 symbols and many tools share parameters.
        if not name and key in self._names:
            return self._names[key]
        name = name or self.reserve()
        self._names.setdefault(key, name)  # an earlier name stays, because `attempt` may take this rule out again
        self._needs[name] = list(options)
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

    def members(
        self, members: Sequence[tuple[str, bool]], extra: str, separator: str, *, ordered: bool, strict: bool
    ) -> str:
        """Return the rule for these members. Each is a rule for a key and its value, with whether it is required.

        A member may occur once. Any number of `extra`, for free keys, may stand among them, or after them if `ordered`.
        """
        if not members:
            return self.rule([f"({extra} ({separator} {extra})*)?" if extra else ""])
        if ordered:
            return self._in_order(members, extra, separator)
        required = [member for member, is_required in members if is_required]
        optional = [member for member, is_required in members if not is_required]
        if self._portable:
            return self._by_subsets(required, optional, extra, separator)
        return self._in_any_order(required, optional, extra, separator, strict)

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

    def _in_any_order(self, required: list[str], optional: list[str], extra: str, separator: str, strict: bool) -> str:
        """Return the rule for members in any order, with one of llguidance's parametric rules.

        A rule such as `r5::0x3` has a parameter, in which one bit records that a member has been written.

        There are only 64 bits, and required members get them first. An optional member without a bit may be repeated,
        which is still valid. Required members without a bit share a counter. With `strict` they must then come in their
        own order, as otherwise a repeated one could stand in for a missing one.

        In llguidance's syntax, `r5::_` is the rule with any parameter where it is defined, and passes the parameter on
        unchanged where it is used. `r5::set_bit(2)` and `r5::incr(...)` pass on a changed one. An option that ends in
        `%if condition` is allowed only while the parameter meets that condition. `[48:64]` is the number in the
        parameter's bits 48 to 63, which is the counter.
        """
        bits = _PARAMETER_BITS - _COUNTER_BITS if len(required) > _PARAMETER_BITS else _PARAMETER_BITS
        counter = f"[{bits}:{_PARAMETER_BITS}]"
        with_bit = (required + optional)[:bits]
        counted = required[bits:]
        unlimited = optional[max(bits - len(required), 0) :]
        if extra:
            unlimited.append(extra)
        rest = self.reserve()  # the parametric rule, for all that follows the first member

        first = [[f"{symbol} {rest}::{1 << bit:#x}"] for bit, symbol in enumerate(with_bit)]
        counted_first = counted[:1] if strict else counted
        first += [[f"{symbol} {rest}::{1 << bits:#x}"] for symbol in counted_first]  # the counter is at one
        first += [[f"{symbol} {rest}::0x0"] for symbol in unlimited]
        if not required:
            first.append([])  # no members at all

        later = [f"{symbol} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, symbol in enumerate(with_bit)]
        for place, symbol in enumerate(counted):
            is_due = f"eq({counter}, {place})" if strict else f"lt({counter}, {len(counted)})"
            later.append(f"{symbol} {rest}::incr({counter}) %if {is_due}")
        later += [f"{symbol} {rest}::_" for symbol in unlimited]

        is_whole = f"is_ones([0:{min(len(required), bits)}])"
        if counted:
            is_whole = f"and({is_whole}, eq({counter}, {len(counted)}))"
        options = [f"{separator} {option}" for option in later]
        options.append(f"{_EMPTY} %if {is_whole}" if required else _EMPTY)
        self._lines.append(f"{rest}::_: " + "\n  | ".join(options))
        name = self.rule(*first)
        self._needs[name] = [required]  # `_check_finite` cannot read the parametric rule
        return name

    def _by_subsets(self, required: list[str], optional: list[str], extra: str, separator: str) -> str:
        """Return the rule for members in any order, with only plain rules.

        There is one rule for each set of members that may have been written, so only a few can be tracked.
        Required members are tracked first. If there are too many of them, they must come in their own order. An
        optional member that is not tracked may be repeated, which is still valid.
        """
        in_order = len(required) > _TRACKED_MEMBERS
        tracked = required if in_order else (required + optional)[:_TRACKED_MEMBERS]
        tracked_optional = len(tracked) - len(required)
        untracked = [[symbol] for symbol in (*optional[tracked_optional:], extra) if symbol]
        any_untracked = self.rule(*untracked) if untracked else ""
        rests: dict[int, str] = {}  # the rule for all that follows, by the bits of the members that have been written

        # What may come after the members whose bits are set in `written`: one more, or else nothing.
        def options(written: int, lead: str) -> list[list[str]]:
            missing = [bit for bit in range(len(tracked)) if not written & (1 << bit)]
            due = missing[:1] if in_order else missing
            more = [[lead, tracked[bit], rests[written | (1 << bit)]] for bit in due]
            may_end = all(bit >= len(required) for bit in missing)  # the required members have the lowest bits
            return [*more, []] if may_end else more

        subsets = [(1 << count) - 1 for count in range(len(tracked) + 1)] if in_order else range(1 << len(tracked))
        for written in reversed(subsets):  # larger sets first, because smaller ones refer to them
            if written or untracked:
                rest = self.rule(*options(written, separator))
                rests[written] = self.rule([f"({separator} {any_untracked})*", rest]) if untracked else rest
        first = options(written=0, lead="")
        if untracked:
            first.append([any_untracked, rests[0]])
        return self.rule(*first)

    def _in_order(self, members: Sequence[tuple[str, bool]], extra: str, separator: str) -> str:
        """Return the rule for members in their own order, which is built from the last member back.

        `later` matches the remaining members after an earlier one, so each has a separator. `first` does if none came.
        """
        later = self.rule([f"({separator} {extra})*" if extra else ""])
        first = self.rule([f"({extra} {later})?" if extra else ""])
        for member, is_required in reversed(members):
            if is_required:
                first = self.rule([member, later])
                later = self.rule([separator, member, later])
            else:
                first = self.rule([member, later], [first])
                later = self.rule([separator, member, later], [later])
        return first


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
