"""Turns a query that a person typed into a tantivy query, and runs it.

A definition matches if it has any of the terms, or all of them if the query contains AND. A name exactly as typed ranks
first, then its other spellings (`parse_config` for `parseConfig`), then other names and bodies by BM25.

With an embedding model, the definitions nearest in meaning match too, and their nearness adds to their BM25 score.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from tantivy import Query, Searcher

from tabby_core.api import SearchResult
from tabby_plugins.code_search.clauses import all_of, any_of, boost, filter_by, fixed_score, preferring, term
from tabby_plugins.code_search.languages import indexed_name
from tabby_plugins.code_search.meaning import MeaningSearch
from tabby_plugins.code_search.store import SCHEMA, read_hit
from tabby_plugins.code_search.vectors import Place
from tabby_plugins.code_search.words import IDENTIFIER, name_key, words

_MAX_QUERY_CHARACTERS = 1000
_MAX_TERMS = 16
_MIN_PREFIX = 3
_EXACT_NAME = 10_000  # the score for a matching name, which is more than BM25 gives for any query
_MEANING_WEIGHT = 2  # The nearest definition gains this many times the best keyword score.
_TYPICAL_SCORE = 10  # This stands for the best keyword score if no keyword matches.
_HITS_TO_SCALE_BY = 50

_FILTER = re.compile(r"""(?<![^\s(])(kind|language|name):\s?["']?([^\s:"'()]+)["']?""", re.IGNORECASE)
_TERM = re.compile(rf'"[^"]*"|{IDENTIFIER.pattern}')
_KINDS = {"struct": "class", "trait": "interface", "enum": "type", "namespace": "module"}


class _Parsed(Struct, frozen=True):
    text: str  # without the filters
    terms: list[str]
    needs_all: bool  # whether the query has AND
    kinds: list[str]  # this and the next two are the values of the filters, such as `kind:class`
    languages: list[str]
    names: list[str]


def search(searcher: Searcher, typed: str, limit: int, offset: int, meaning: MeaningSearch | None) -> SearchResult:
    parsed = _parse(typed[:_MAX_QUERY_CHARACTERS])
    query = _query(parsed)
    # Quotes and AND ask for exact words, which a definition that is only near in meaning may lack.
    if meaning and parsed.terms and not parsed.needs_all and '"' not in parsed.text:
        neighbours = meaning.nearest(searcher, parsed.text, parsed.kinds, parsed.languages)
        if neighbours:
            query = _query(parsed, _nearness(neighbours, _best_keyword_score(searcher, query)))
    # The limit and offset are clamped. tantivy panics at a limit of 0, and it allocates memory for limit + offset hits
    # however small the index is.
    size = searcher.num_docs
    found = searcher.search(query, max(1, min(limit, size)), offset=min(offset, size))
    hits = [read_hit(searcher, score, address) for score, address in found.hits[:limit]]
    return SearchResult(hits, found.count)  # type: ignore[attr-defined]  # missing from tantivy's stubs


def _parse(typed: str) -> _Parsed:
    """Take a query apart: `kind:class Shape AND area` has one kind and two terms, both of which are needed."""
    filters = defaultdict(list)
    for field, value in _FILTER.findall(typed):
        filters[field.lower()].append(value)
    text = _FILTER.sub(" ", typed).strip()
    terms = _TERM.findall(text)
    needs_all = "AND" in terms
    if filters or len(terms) > 1:  # an AND or OR that is the whole query is searched for
        terms = [one for one in terms if one not in ("AND", "OR")]
    return _Parsed(
        text,
        terms=[one for one in terms if words(one)][:_MAX_TERMS],
        needs_all=needs_all,
        kinds=[_KINDS.get(kind, kind) for kind in map(str.lower, filters["kind"])],
        languages=list(map(indexed_name, filters["language"])),
        names=filters["name"],
    )


def _query(parsed: _Parsed, nearness: Sequence[Query] = ()) -> Query:
    """Return the query that needs each kind of filter to match, and also the terms or else one of `nearness`."""
    text, terms = parsed.text, parsed.terms
    required = []
    if parsed.kinds:
        required.append(filter_by("kind", parsed.kinds))
    if parsed.languages:
        required.append(filter_by("language", parsed.languages))
    if parsed.names:
        required.append(any_of(any_of([_in_name(name), _named(name, _EXACT_NAME)]) for name in parsed.names))
    if terms:
        combine = all_of if parsed.needs_all else any_of
        terms_as_name = _named(" ".join(terms), _EXACT_NAME)
        # The whole text is also tried as a name, because names such as `valid?` and `operator+` hold punctuation.
        as_typed = fixed_score(2 * _EXACT_NAME, term("name", text))
        required.append(any_of([combine(map(_anywhere, terms)), terms_as_name, as_typed, *nearness]))
    elif text and not required:  # it is only punctuation, such as the name of the operator `<=>`
        required.append(term("name", text))
    # In `Shape::area`, each term may be the name or its scope, which is its class, file or folder.
    bonuses = [any_of([_named(one, 10), term("scope", name_key(one))]) for one in terms] if len(terms) > 1 else []
    return preferring(all_of(required), bonuses)


def _best_keyword_score(searcher: Searcher, query: Query) -> float:
    """Return the query's best score below that of an exact name. It sets the scale, as BM25 has no fixed range."""
    scores = (score for score, _ in searcher.search(query, _HITS_TO_SCALE_BY, count=False).hits)
    return next((score for score in scores if score < _EXACT_NAME), _TYPICAL_SCORE)


def _nearness(neighbours: dict[Place, float], best_keyword_score: float) -> list[Query]:
    """Return a query for each neighbour, which gives it its points. An exact name still outranks them all."""
    most = min(_MEANING_WEIGHT * best_keyword_score, _EXACT_NAME / 2)
    queries = []
    for place, nearness in neighbours.items():
        # These fields together identify the definition in the index.
        parts = [term("file", place.file), term("name", place.name), term("kind", place.kind)]
        if owner := name_key(place.owner):
            parts.append(term("scope", owner))
        queries.append(fixed_score(most * nearness, all_of(parts)))
    return queries


def _named(name: str, points: float) -> Query:
    """Match the definitions of this name in any spelling. The exact spelling scores twice the points."""
    return any_of([fixed_score(points, term("name_key", name_key(name))), fixed_score(points, term("name", name))])


def _in_name(typed: str) -> Query:
    """Match the names that have all the words of a term, or that start with it."""
    key = name_key(typed)
    ways = [boost(2, all_of(term("name_words", word) for word in words(typed)))]
    if len(key) >= _MIN_PREFIX:
        ways.append(fixed_score(2, Query.fuzzy_term_query(SCHEMA, "name_key", key, distance=0, prefix=True)))
    return any_of(ways)


def _anywhere(typed: str) -> Query:
    """Match a term in a definition's text, and unless it is in quotes, in its name too."""
    parts = words(typed)
    in_text = Query.phrase_query(SCHEMA, "text", [*parts]) if len(parts) > 1 else term("text", parts[0])
    return in_text if typed.startswith('"') else any_of([in_text, _in_name(typed)])
