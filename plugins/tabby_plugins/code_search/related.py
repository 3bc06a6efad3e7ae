"""Finds the definitions that would help a model to continue some code.

Definitions of the functions whose parentheses are still open rank first, innermost first. Next come those of the names
that the code has used, latest first, and then definitions that share the code's rarer words. If several definitions
have one name, the code's other words decide: both `json.loads(` and `from json import loads` favour the one in json.
"""

import re
from collections import Counter
from collections.abc import Iterator

from tantivy import Query, Searcher

from tabby_core.api import SearchHit
from tabby_plugins.code_search.clauses import all_of, any_of, boost, filter_by, fixed_score, preferring, term
from tabby_plugins.code_search.languages import family
from tabby_plugins.code_search.store import read_hit
from tabby_plugins.code_search.words import IDENTIFIER, name_key, words

_RECENT_CHARACTERS = 1500
_MAX_OPEN_CALLS = 3
_MAX_NAMES = 16
_MAX_SCOPES = 48
_MAX_WORDS = 8
_MAX_NAMESAKES = 3
_COMMON = 50  # a name with more definitions than this, such as `__init__`, is too common to search for
_RARE = 0.02  # a word in a larger share of the definitions than this, such as a keyword, is not searched for
_OPEN_CALL = 200  # the score for an unclosed call; any other match scores a few dozen

_PARENTHESIS = re.compile(r"[()]")
_CALLEE = re.compile(r"(?:\b(\w+)(?:\.|::|->)|(\.))?\b(\w+[?!]?)(?:(?:::)?<[^<>()]*>)? ?\Z")
_USE = re.compile(r"\b(\w+)(\()?")


def related(searcher: Searcher, code: str, language: str, limit: int) -> list[SearchHit]:
    recent = code[-_RECENT_CHARACTERS:]
    names = [*_open_calls(recent), *_used_names(searcher, recent)]
    identifiers = list(dict.fromkeys(reversed(IDENTIFIER.findall(recent))))
    scopes = [term("scope", name_key(identifier)) for identifier in identifiers[:_MAX_SCOPES]]
    query = any_of([preferring(any_of(names), [boost(0.5, any_of(scopes))]), *_rare_words(searcher, identifiers)])
    query = all_of([query, filter_by("language", family(language))])

    hits: list[SearchHit] = []
    namesakes: Counter[str] = Counter()
    for score, address in searcher.search(query, max(1, min(4 * limit, searcher.num_docs)), count=False).hits:
        if len(hits) >= limit:
            break
        hit = read_hit(searcher, score, address)
        namesakes[hit.name] += 1
        if namesakes[hit.name] <= _MAX_NAMESAKES:
            hits.append(hit)
    return hits


def _open_calls(code: str) -> Iterator[Query]:
    opened: list[int] = []
    for parenthesis in _PARENTHESIS.finditer(code):
        if parenthesis[0] == "(":
            opened.append(parenthesis.start())
        elif opened:
            opened.pop()
    callees = (_CALLEE.search(code[max(0, position - 120) : position]) for position in opened[::-1][:_MAX_OPEN_CALLS])
    for depth, callee in enumerate(filter(None, callees)):
        receiver, dot, name = callee.groups()
        bonuses = [fixed_score(30, term("scope", name_key(receiver)))] if receiver else []
        kinds = ("function", "method", "class") if receiver or dot else ("function", "class", "macro")
        bonuses.append(fixed_score(15, filter_by("kind", kinds)))
        # A Rust macro is called as `name!` but defined as `name`.
        named = any_of(term("name", spelling) for spelling in {name, name.removesuffix("!")})
        yield preferring(fixed_score(_OPEN_CALL * (_MAX_OPEN_CALLS - depth), named), bonuses)


def _used_names(searcher: Searcher, code: str) -> list[Query]:
    # A plain lower-case word that is not called is most likely a local variable.
    uses = [name for name, call in _USE.findall(code) if call or "_" in name or not name.islower()]
    defined = [name for name in dict.fromkeys(reversed(uses)) if 0 < searcher.doc_freq("name", name) <= _COMMON]
    return [boost(3 / (1 + age / 8), term("name", name)) for age, name in enumerate(defined[:_MAX_NAMES])]


def _rare_words(searcher: Searcher, identifiers: list[str]) -> list[Query]:
    counts = {word: searcher.doc_freq("text", word) for word in words(" ".join(identifiers[:_MAX_SCOPES]))}
    most = max(2, searcher.num_docs * _RARE)
    rare = [word for word, count in counts.items() if 0 < count <= most and len(word) > 2]
    rarest = sorted(rare, key=counts.__getitem__)
    return [boost(0.3, term("text", word)) for word in rarest[:_MAX_WORDS]]
