"""Finds the markers around a call's name and arguments, by comparing two calls that a template has printed.

Text that comes before both calls is the call's head, and text that comes only before the first opens the wrapper. In
the same way, text after both calls is the call's tail, and text only after the second closes the wrapper. What remains
between the two calls is the separator.
"""

import re

from tabby_core.api import Call, Envelope, Id, Index, Name, Wrapper
from tabby_core.api.vocabulary import Part
from tabby_core.detection.derive.atoms import TAG, common_first_literals, common_last_literals, literals
from tabby_core.detection.derive.bodies import find_body
from tabby_core.detection.derive.specimens import IDS, PLAIN, Specimens
from tabby_core.detection.derive.stated import Syntax
from tabby_core.prompt.probe import NAME
from tabby_core.syntax.grammar.frame import ANY_ID

_VARYING = re.compile(
    rf"(?P<prefix>\w+\.)?(?P<name>{NAME})(?:(?P<counter>[:#])\d+)?|(?P<id>{'|'.join(IDS)})|(?<![\w.])(?P<index>[012])(?![\w.])"
)


def printed_syntax(specimens: Specimens) -> Syntax:
    """Return the syntax of the template's calls. If none fits, raise `ValueError` with what is missing."""
    if specimens.prints_two_calls:
        # The text is `opening`, a call's `parts`, `between`, the second call's parts, and `closing`.
        opening, parts, after_first_call = _dissect(specimens.calls(PLAIN, PLAIN), specimens)
        between, _, closing = _dissect(after_first_call, specimens)
        tail, separator, head = _split_between(between, opening, closing)
    else:
        opening, parts, closing = _dissect(specimens.calls(PLAIN), specimens)
        if opening.rstrip().endswith("[") and closing.lstrip().startswith("]"):  # a list of one call, so these wrap it
            head = tail = ""
            separator = ", "
        else:  # with nothing to compare, all markup belongs to the call
            head, tail = opening, closing
            separator = ""
    heads, tails = literals(head), literals(tail)
    before = literals(opening.removesuffix(head))
    after = literals(closing.removeprefix(tail))
    if before or after:  # markup that stands once around both calls
        return Syntax(Call(*heads, *parts, *tails), Wrapper(tuple(before), tuple(after)), separator)
    # If a call is complete without its outer tags, they become a wrapper, so that the parser can recover when a model
    # leaves them out.
    is_whole = isinstance(parts[0], Envelope) or (len(heads) > 1 and len(tails) > 1)
    if is_whole and heads and tails and TAG.fullmatch(heads[0].strip()):
        inner = "".join(tails[:-1]).rstrip()  # the tail without its last tag
        wrapper = Wrapper((heads[0],), (tail.removeprefix(inner),), shared=False)
        return Syntax(Call(*heads[1:], *parts, *literals(inner)), wrapper, separator)
    return Syntax(Call(*heads, *parts, *tails), wrapper=None, separator=separator)


def _split_between(between: str, opening: str, closing: str) -> tuple[str, str, str]:
    """Split the text between two calls into the first call's tail, the separator, and the second call's head."""
    if opening and between.endswith(opening):
        head = opening
        before_head = between.removesuffix(opening)
    else:
        head = common_last_literals(opening, between)
        before_head = between.removesuffix(common_last_literals(between, opening))
    if closing and before_head.startswith(closing):
        tail = closing
        separator = before_head.removeprefix(closing)
    else:
        tail = common_first_literals(closing, before_head)
        separator = before_head.removeprefix(common_first_literals(before_head, closing))
    return tail, separator, head


def _dissect(text: str, specimens: Specimens) -> tuple[str, list[Part], str]:
    """Split the first call into the text before its name, its parts up to the end of its arguments, and the rest."""
    found = find_body(text, specimens)
    if found is None:
        raise ValueError("arguments in a known shape: one JSON object, keywords in brackets, or a tag for each")
    before = text[: found.start]
    # The places before the arguments that differ between calls: the tool's name, and the call's id or number.
    words = [word for word in _VARYING.finditer(before) if not _is_fixed_digit(word, specimens)]
    if not isinstance(found.body, Envelope) and not any(word["name"] for word in words):
        raise ValueError("the tool's name before its arguments")
    # Each run of fixed text ends where the next word or the arguments begin.
    head_end, *markup_ends = [*(word.start() for word in words), len(before)]
    parts: list[Part] = []
    for word, markup_end in zip(words, markup_ends, strict=True):
        if word["name"]:
            parts.append(Name(word["prefix"] or "", word["counter"] or ""))
        elif word["id"]:
            parts.append(Id(ANY_ID))
        else:
            parts.append(Index(int(word["index"])))
        parts += literals(before[word.end() : markup_end])
    return before[:head_end], [*parts, found.body], text[found.end :]


def _is_fixed_digit(word: re.Match[str], specimens: Specimens) -> bool:
    """Return whether a digit is the same in both calls. It is then part of a marker, and not the call's number."""
    if not word["index"]:
        return False
    # The few characters before the digit find its place in each of the two calls.
    before = re.escape(word.string[max(word.start() - 6, 0) : word.start()])
    return len(set(re.findall(rf"{before}(\d)", specimens.calls(PLAIN, PLAIN)))) < 2
