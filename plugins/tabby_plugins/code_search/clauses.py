"""Builds the parts of a tantivy query. No text goes to its query parser, so none can cause a syntax error."""

from collections.abc import Iterable

from tantivy import Occur, Query

from tabby_plugins.code_search.store import SCHEMA


def term(field: str, value: str) -> Query:
    """Match a value in a field, scored by BM25."""
    return Query.term_query(SCHEMA, field, value, "freq")


def any_of(queries: Iterable[Query]) -> Query:
    return Query.boolean_query([(Occur.Should, query) for query in queries])


def all_of(queries: Iterable[Query]) -> Query:
    return Query.boolean_query([(Occur.Must, query) for query in queries])


def fixed_score(points: float, query: Query) -> Query:
    return Query.const_score_query(query, points)


def boost(factor: float, query: Query) -> Query:
    return Query.boost_query(query, factor)


def filter_by(field: str, values: Iterable[str]) -> Query:
    """Match any of these values without adding to the score."""
    return fixed_score(0, any_of(term(field, value) for value in values))


def preferring(required: Query, bonuses: Iterable[Query]) -> Query:
    """Match `required`, and add the score of each bonus query that also matches."""
    return Query.boolean_query([(Occur.Must, required), *((Occur.Should, bonus) for bonus in bonuses)])
