"""Finds the literals around a call's name and arguments, by comparing two calls that a template has printed.

What stands before both calls is a call's head, and what stands only before the first opens the wrapper. Their ends give
the call's tail and the wrapper's close in the same way. What is left between the two calls is the separator.
"""

import re

from tabby_core.api import Call, Envelope, Id, Index, Name, Wrapper
from tabby_core.api.vocabulary import Part
from tabby_core.models.derive.atoms import TAG, common_first_literals, common_last_literals, literals
from tabby_core.models.derive.bodies import find_body
from tabby_core.models.derive.specimens import IDS, PLAIN, Specimens
from tabby_core.models.derive.stated import Syntax
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.grammar.calls import ANY_ID

_VARYING = re.compile(
    rf"(?P<prefix>\w+\.)?(?P<name>{NAME})(?:(?P<counter>[:#])\d+)?|(?P<id>{'|'.join(IDS)})|(?<![\w.])(?P<index>[012])(?![\w.])"
)


def printed_syntax(specimens: Specimens) -> Syntax:
    """Raise `ValueError` with what is missing, if the calls have no shape that the vocabulary can describe."""
    if not specimens.prints_two_calls:
        head, parts, tail = _dissect(specimens.calls(PLAIN), specimens)
        opening, closing, separator = head, tail, ""
        if head.rstrip().endswith("[") and tail.lstrip().startswith("]"):
            head, tail, separator = "", "", ", "
    else:
        opening, parts, rest = _dissect(specimens.calls(PLAIN, PLAIN), specimens)
        between, _, closing = _dissect(rest, specimens)
        if opening and between.endswith(opening):
            head, between = opening, between.removesuffix(opening)
        else:
            head = common_last_literals(opening, between)
            between = between.removesuffix(common_last_literals(between, opening))
        if closing and between.startswith(closing):
            tail, separator = closing, between.removeprefix(closing)
        else:
            tail = common_first_literals(closing, between)
            separator = between.removeprefix(common_first_literals(between, closing))
    heads, tails = literals(head), literals(tail)
    before, after = literals(opening.removesuffix(head)), literals(closing.removeprefix(tail))
    if before or after:
        return Call(*heads, *parts, *tails), Wrapper(tuple(before), tuple(after)), separator
    # Tags around a call that is whole without them are a wrapper, which a model may forget.
    is_whole = isinstance(parts[0], Envelope) or (len(heads) > 1 and len(tails) > 1)
    if is_whole and heads and tails and TAG.fullmatch(heads[0].strip()):
        inner = "".join(tails[:-1]).rstrip()
        wrapper = Wrapper((heads[0],), (tail.removeprefix(inner),), shared=False)
        return Call(*heads[1:], *parts, *literals(inner)), wrapper, separator
    return Call(*heads, *parts, *tails), None, separator


def _dissect(text: str, specimens: Specimens) -> tuple[str, list[Part], str]:
    """Return what stands before the first call's name, the parts from there to its arguments' end, and the rest."""
    found = find_body(text, specimens)
    if found is None:
        raise ValueError("arguments in a known shape: one JSON object, keywords in brackets, or a tag for each")
    before = text[: found.start]
    words = [word for word in _VARYING.finditer(before) if not _is_fixed_digit(word, specimens)]
    if not isinstance(found.body, Envelope) and not any(word["name"] for word in words):
        raise ValueError("the tool's name before its arguments")
    ends = [*(word.start() for word in words), len(before)]
    parts: list[Part] = []
    for word, end in zip(words, ends[1:], strict=True):
        if word["name"]:
            parts.append(Name(word["prefix"] or "", word["counter"] or ""))
        else:
            parts.append(Id(ANY_ID) if word["id"] else Index(int(word["index"])))
        parts += literals(before[word.end() : end])
    return before[: ends[0]], [*parts, found.body], text[found.end :]


def _is_fixed_digit(word: re.Match[str], specimens: Specimens) -> bool:
    """A digit is a call's number only if the two calls differ in it."""
    if not word["index"]:
        return False
    before = re.escape(word.string[max(word.start() - 6, 0) : word.start()])
    return len(set(re.findall(rf"{before}(\d)", specimens.calls(PLAIN, PLAIN)))) < 2
