"""Turns a query that a person typed into a tantivy query, and runs it.

A definition matches if it has any of the terms, or all of them if the query contains AND. A name exactly as typed ranks
first, then its other spellings (`parse_config` for `parseConfig`), then other names and bodies by BM25.
"""

import re
from collections import defaultdict

from tantivy import Query, Searcher

from tabby_core.api import SearchResult
from tabby_plugins.code_search.clauses import all_of, any_of, boost, filter_by, fixed_score, preferring, term
from tabby_plugins.code_search.languages import indexed_name
from tabby_plugins.code_search.store import SCHEMA, read_hit
from tabby_plugins.code_search.words import IDENTIFIER, name_key, words

_MAX_QUERY_CHARACTERS = 1000
_MAX_TERMS = 16
_MIN_PREFIX = 3
_EXACT_NAME = 10_000  # the score for a matching name, which is more than BM25 gives for any query

_FILTER = re.compile(r"""(?<![^\s(])(kind|language|name):\s?["']?([^\s:"'()]+)["']?""", re.IGNORECASE)
_TERM = re.compile(rf'"[^"]*"|{IDENTIFIER.pattern}')
_KINDS = {"struct": "class", "trait": "interface", "enum": "type", "namespace": "module"}


def search(searcher: Searcher, typed: str, limit: int, offset: int) -> SearchResult:
    # The limit and offset are clamped. tantivy panics at a limit of 0, and it allocates memory for limit + offset hits
    # however small the index is.
    size = searcher.num_docs
    found = searcher.search(_query(typed[:_MAX_QUERY_CHARACTERS]), max(1, min(limit, size)), offset=min(offset, size))
    hits = [read_hit(searcher, score, address) for score, address in found.hits[:limit]]
    return SearchResult(hits, found.count)  # type: ignore[attr-defined]  # missing from tantivy's stubs


def _query(typed: str) -> Query:
    filters = defaultdict(list)
    for field, value in _FILTER.findall(typed):
        filters[field.lower()].append(value)
    text = _FILTER.sub(" ", typed).strip()
    terms = _TERM.findall(text)
    combine = all_of if "AND" in terms else any_of
    if filters or len(terms) > 1:
        terms = [one for one in terms if one not in ("AND", "OR")]
    terms = [one for one in terms if words(one)][:_MAX_TERMS]

    required = []
    if kinds := [kind.lower() for kind in filters["kind"]]:
        required.append(filter_by("kind", [_KINDS.get(kind, kind) for kind in kinds]))
    if filters["language"]:
        required.append(filter_by("language", map(indexed_name, filters["language"])))
    if filters["name"]:
        required.append(any_of(any_of([_in_name(name), _named(name, _EXACT_NAME)]) for name in filters["name"]))
    if terms:
        whole = _named(" ".join(terms), _EXACT_NAME)
        # The whole text is also tried as a name, because names such as `valid?` and `operator+` hold punctuation.
        required.append(
            any_of([combine(map(_anywhere, terms)), whole, fixed_score(2 * _EXACT_NAME, term("name", text))])
        )
    elif text and not required:
        required.append(term("name", text))
    # In `Shape::area`, each term may be the name or its scope.
    bonuses = [any_of([_named(one, 10), term("scope", name_key(one))]) for one in terms] if len(terms) > 1 else []
    return preferring(all_of(required), bonuses)


def _named(name: str, points: float) -> Query:
    """Match the definitions of this name in any spelling. The exact spelling scores twice the points."""
    return any_of([fixed_score(points, term("name_key", name_key(name))), fixed_score(points, term("name", name))])


def _in_name(typed: str) -> Query:
    key = name_key(typed)
    ways = [boost(2, all_of(term("name_words", word) for word in words(typed)))]
    if len(key) >= _MIN_PREFIX:
        ways.append(fixed_score(2, Query.fuzzy_term_query(SCHEMA, "name_key", key, distance=0, prefix=True)))
    return any_of(ways)


def _anywhere(typed: str) -> Query:
    parts = words(typed)
    in_text = Query.phrase_query(SCHEMA, "text", [*parts]) if len(parts) > 1 else term("text", parts[0])
    return in_text if typed.startswith('"') else any_of([in_text, _in_name(typed)])
