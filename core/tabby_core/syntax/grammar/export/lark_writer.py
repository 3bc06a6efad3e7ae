"""Writes a grammar in Lark, for an engine that runs llguidance.

Such an engine never matches a special token by its text. The grammar must name the token's id, and an id may stand in
a rule but not in a lexeme. So each lexeme that can hold a special token is cut there, and becomes a rule.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.grammar import rules
from tabby_core.syntax.grammar.export.automata import automaton
from tabby_core.syntax.grammar.export.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Choice,
    Expression,
    Intersection,
    Letters,
    Lexeme,
    Repeat,
    Rule,
    Sequence,
    Text,
    Verbatim,
    choice,
    intersection,
    literal,
    other_than,
    repeat,
    sequence,
)

_NO_MATCH = r"/[^\s\S]/"


def write_lark(start: Expression, tokens: Mapping[str, int], markers: Iterable[str]) -> str:
    """`tokens` gives the id of each special token. Free text may hold those that are part of one of the `markers`."""
    return _Writer(tokens, markers).write(start)


class _Cut(NamedTuple):
    """One way in which a match can reach its first special token."""

    before: Expression
    token: str
    after: Expression


class _Writer:
    def __init__(self, tokens: Mapping[str, int], markers: Iterable[str]) -> None:
        self._tokens = tokens
        self._markers = frozenset(marker for marker in markers if any(token in marker for token in tokens))
        self._lines: list[str] = []
        self._names: dict[Expression, str] = {}
        self._terminals: dict[Expression, str] = {}
        self._unwritten: deque[Expression] = deque()

    def write(self, start: Expression) -> str:
        first = f"start: {self._symbols(start)}"
        while self._unwritten:
            expression = self._unwritten.popleft()
            body = self._symbols(expression.body) if isinstance(expression, Rule) else self._cut_lexeme(expression)
            self._lines.append(f"{self._names[expression]}: {body}")
        return "\n".join([first, *self._lines]) + "\n"

    def _symbols(self, expression: Expression) -> str:
        """Write a part of a rule."""
        match expression:
            case Choice(options) if options:
                return rules.either(map(self._symbols, options))
            case Sequence(parts):
                return " ".join(map(self._symbols, parts))
            case Repeat(body):
                return f"({self._symbols(body)}){_counts(expression)}"
            case Verbatim(lark):
                return lark
            case Lexeme(body):
                return self._lexeme(body)
            case Rule():
                return self._name(expression)
        return self._lexeme(expression)

    def _lexeme(self, body: Expression) -> str:
        _, cuts = self._cut(body, self._markers)
        return self._name(body) if cuts else self._terminal(body)

    def _name(self, expression: Expression) -> str:
        if expression not in self._names:
            self._names[expression] = f"r{len(self._names)}"
            self._unwritten.append(expression)
        return self._names[expression]

    def _terminal(self, body: Expression) -> str:
        if isinstance(body, Text):
            return rules.literal(body.text)
        if body not in self._terminals:
            self._terminals[body] = f"T{len(self._terminals)}"
            self._lines.append(f"{self._terminals[body]}: {_regular(body)}")
        return self._terminals[body]

    def _cut_lexeme(self, body: Expression) -> str:
        """Write a lexeme as a rule's options: its text without special tokens, or text, a token's id, and the rest."""
        plain, cuts = self._cut(body, self._markers)
        ids = defaultdict(list)  # cuts that differ only in their token share one option
        for cut in cuts:
            ids[cut.before, cut.after].append(f"<[{self._tokens[cut.token]}]>")
        options = [] if plain is NOTHING else [self._terminal(plain)]
        for (before, after), tokens in ids.items():
            lead = "" if before is EMPTY else self._terminal(before)
            tail = "" if after is EMPTY else self._lexeme(after)
            options.append(f"{lead} {rules.either(tokens)} {tail}".strip())
        return " | ".join(options)

    def _cut(self, body: Expression, free: frozenset[str]) -> tuple[Expression, list[_Cut]]:
        """Return the matches that hold no special token, and the cuts of all others.

        A literal always has its tokens. Text of any length, such as a string's content, may hold the markers in `free`.
        """
        checkpoint()
        plain = body
        cuts: list[_Cut] = []
        match body:
            case Text(text) if tokens_in_text := [token for token in self._tokens if token in text]:
                # The first, and then the longest.
                token = min(tokens_in_text, key=lambda token: (text.index(token), -len(token)))
                before, _, after = text.partition(token)
                plain = NOTHING
                cuts = [_Cut(literal(before), token, literal(after))]
            case Choice(options):
                results = [self._cut(option, free) for option in options]
                plain = choice(*(option for option, _ in results))
                cuts = [cut for _, option_cuts in results for cut in option_cuts]
            case Sequence(parts):
                plain = EMPTY  # the parts so far, without a special token
                for index, part in enumerate(parts):
                    part_plain, part_cuts = self._cut(part, free)
                    cuts += _within(plain, part_cuts, sequence(*parts[index + 1 :]))
                    plain = sequence(plain, part_plain)
            case Repeat(item, least, most):
                item_plain, item_cuts = self._cut(item, free)
                plain = repeat(item_plain, least, most)
                if most is None:  # text of any length, which may hold each free marker that it matches
                    fitting = (literal(marker) for marker in sorted(free) if body.after(marker).nullable)
                    _, marker_cuts = self._cut(choice(*fitting), free)
                    cuts = _within(repeat(item_plain), item_cuts + marker_cuts, repeat(item))
                else:  # a counted repeat is cut only in its first item
                    cuts = _within(EMPTY, item_cuts, repeat(item, max(least - 1, 0), most - 1))
            case Intersection((required,), excluded):
                required_plain, required_cuts = self._cut(required, _resetting(free, excluded))
                plain = intersection(required_plain, excluded=excluded)
                cuts = [_excluding(cut, excluded) for cut in required_cuts]
        return plain, [cut for cut in cuts if NOTHING not in (cut.before, cut.after)]


def _within(before: Expression, cuts: list[_Cut], after: Expression) -> list[_Cut]:
    return [_Cut(sequence(before, cut.before), cut.token, sequence(cut.after, after)) for cut in cuts]


def _excluding(cut: _Cut, excluded: Expression) -> _Cut:
    """Return the cut with `excluded` ruled out on both sides of its token.

    After the token, the text before it is unknown, so the exclusion goes on from just its last literal and the token.
    """
    last = cut.before.parts[-1] if isinstance(cut.before, Sequence) else cut.before
    known = last.text if isinstance(last, Text) else ""
    before = cut.before if isinstance(cut.before, Text) else intersection(cut.before, excluded=excluded)
    return _Cut(before, cut.token, intersection(cut.after, excluded=excluded.after(known + cut.token)))


@scoped_lru_cache(256)
def _resetting(markers: frozenset[str], excluded: Expression) -> frozenset[str]:
    """Return the markers after which the exclusion is in the same state, whatever text came before them.

    Any other marker could complete an excluded text, such as a closing tag, without the grammar seeing it.
    """
    states = [state for state in automaton(excluded) if state is not ANY_TEXT] if markers else []
    return frozenset(text for text in markers if all(state.after(text) is excluded.after(text) for state in states))


def _regular(expression: Expression, *, negated: bool = False) -> str:
    """Write a part of a terminal. `negated` says that it stands inside a complement."""
    match expression:
        case Text(text):
            return rules.literal(text)
        case Letters(ranges):
            valid = other_than([*other_than(ranges), (0xD800, 0xDFFF)])  # the ranges without the surrogates
            return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in valid) + "]/"
        case Choice(options):
            return rules.either(_regular(option, negated=negated) for option in options) if options else _NO_MATCH
        case Sequence(parts):
            return " ".join(_regular(part, negated=negated) for part in parts)
        case Repeat() if expression is ANY_TEXT:
            # The complement of any text is all invalid UTF-8, on which the lexer can run out of fuel.
            return rules.ANY_BYTES if negated else rules.ANY_TEXT
        case Repeat(body):
            return f"({_regular(body, negated=negated)}){_counts(expression)}"
        case Intersection(required, excluded):
            exclusion = [] if excluded is NOTHING else [f"~({_regular(excluded, negated=True)})"]
            return "(" + " & ".join([*map(_regular, required), *exclusion]) + ")"
    assert isinstance(expression, Verbatim)
    return expression.lark


def _counts(expression: Repeat) -> str:
    return f"{{{expression.least},{expression.most or ''}}}"
