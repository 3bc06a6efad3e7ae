"""Splits and compares markup in whole atoms: an atom is a tag, a word or any other single character.

Comparing by character would find that `<call>` and `<cell>` share `<c`, which is no use as a marker.
"""

import re

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_][A-Z_ ]*\]")

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
# A literal ends at a line break, where two tags meet, and at the bracket of a list.
_BORDER = re.compile(
    r"""(?<=\n)(?=\S) | (?<=\n[ ])(?=\S) | (?<=\s\s)(?=\S) | (?<=>)(?=[<{]|\[[^<]) | (?<=[A-Z]\])(?=[<\[])
      | (?<=[>\]][ ])(?=[<\[]) | (?<=[\w>`])(?=\[\s*\Z) | (?<=\A\])(?=[<`]\S)(?!<\]) | (?<=\n\])(?=[<`]\S)(?!<\])
      | (?<=```)(?=<)""",
    re.VERBOSE,
)


def literals(text: str) -> list[str]:
    """Split text into the literals of a format. Each keeps the whitespace that follows it.

    The parser accepts any whitespace between two literals, but not inside one.
    """
    pieces = [piece for piece in _BORDER.split(text) if piece]
    return [pieces[0] + pieces[1], *pieces[2:]] if len(pieces) > 1 and pieces[0].isspace() else pieces


def first_literal(text: str) -> str:
    return next(iter(literals(text)), "").strip()


def slashed(opener: str) -> list[str]:
    """Return the likely closers of a tag: <call> gives </call>, and <|call|> gives <|/call|>."""
    return [f"{opener[:place]}/{opener[place:]}" for place in (1, 2)]


def common_start(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first), _ATOM.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])[::-1])


def common_first_literals(first: str, second: str) -> str:
    """Return the literals with which both texts begin, with the whitespace that they have in the first."""
    return "".join(_shared(literals(first), literals(second), layout_counts=False)).rstrip()


def common_last_literals(first: str, second: str) -> str:
    return "".join(_shared(literals(first)[::-1], literals(second)[::-1], layout_counts=False)[::-1]).lstrip()


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _shared(first: list[str], second: list[str], *, layout_counts: bool = True) -> list[str]:
    for count, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other and (layout_counts or one.strip() != other.strip()):
            return first[:count]
    return first[: len(second)]
