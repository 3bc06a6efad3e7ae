"""Finds the definitions of the functions whose parentheses are still open at the end of some code, innermost first.

If several definitions have one name, the code's other words decide: both `json.loads(` and `from json import loads`
favour the one in json. For that, the index's field `scope` has the names of a definition's folder, file and class.
"""

import re
from collections import Counter
from collections.abc import Iterator

from tantivy import Query, Searcher

from tabby_core.api import SearchHit
from tabby_plugins.code_search.clauses import all_of, any_of, boost, filter_by, fixed_score, preferring, term
from tabby_plugins.code_search.languages import family
from tabby_plugins.code_search.store import read_hit
from tabby_plugins.code_search.words import IDENTIFIER, name_key

_RECENT_CHARACTERS = 1500
_MAX_OPEN_CALLS = 3
_MAX_SCOPES = 48
_MAX_NAMESAKES = 3
_CALLEE_CHARACTERS = 120  # how far before a parenthesis its callee may start
_NAME_POINTS, _RECEIVER_POINTS, _KIND_POINTS = 200, 30, 15  # the name counts far more than the two bonuses

_PARENTHESIS = re.compile(r"[()]")
_CALLEE = re.compile(r"(?:\b(\w+)(?:\.|::|->)|(\.))?\b(\w+[?!]?)(?:(?:::)?<[^<>()]*>)? ?\Z")


def related(searcher: Searcher, code: str, language: str, limit: int) -> list[SearchHit]:
    recent = code[-_RECENT_CHARACTERS:]
    identifiers = list(dict.fromkeys(reversed(IDENTIFIER.findall(recent))))  # distinct, and the latest first
    scopes = [term("scope", name_key(identifier)) for identifier in identifiers[:_MAX_SCOPES]]
    query = preferring(any_of(_open_calls(recent)), [boost(0.5, any_of(scopes))])
    query = all_of([query, filter_by("language", family(language))])

    hits: list[SearchHit] = []
    namesakes: Counter[str] = Counter()
    to_fetch = min(4 * limit, searcher.num_docs)  # more than `limit`, because surplus namesakes are dropped
    for score, address in searcher.search(query, max(1, to_fetch), count=False).hits:  # tantivy panics at a limit of 0
        if len(hits) >= limit:
            break
        hit = read_hit(searcher, score, address)
        namesakes[hit.name] += 1
        if namesakes[hit.name] <= _MAX_NAMESAKES:
            hits.append(hit)
    return hits


def _open_calls(code: str) -> Iterator[Query]:
    """Yield a query for the callee of each open parenthesis. An inner call scores more than an outer one."""
    opened: list[int] = []
    for parenthesis in _PARENTHESIS.finditer(code):
        if parenthesis[0] == "(":
            opened.append(parenthesis.start())
        elif opened:
            opened.pop()
    innermost = opened[::-1][:_MAX_OPEN_CALLS]
    callees = (_CALLEE.search(code[max(0, position - _CALLEE_CHARACTERS) : position]) for position in innermost)
    for depth, callee in enumerate(filter(None, callees)):
        # `json.loads` has a receiver, and `f().loads` only a dot.
        receiver, dot, name = callee.groups()
        bonuses = [fixed_score(_RECEIVER_POINTS, term("scope", name_key(receiver)))] if receiver else []
        kinds = ("function", "method", "class") if receiver or dot else ("function", "class", "macro")
        bonuses.append(fixed_score(_KIND_POINTS, filter_by("kind", kinds)))
        # A Rust macro is called as `name!` but defined as `name`.
        named = any_of(term("name", spelling) for spelling in {name, name.removesuffix("!")})
        yield preferring(fixed_score(_NAME_POINTS * (_MAX_OPEN_CALLS - depth), named), bonuses)
