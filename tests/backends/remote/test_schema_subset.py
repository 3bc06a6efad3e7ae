import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_backends.remote import schema_subset
from tabby_backends.remote.schema_subset import fit_schema
from tabby_core.api import ApiError


@pytest.mark.parametrize(
    ("kind", "keyword", "value"),
    [
        ("string", "maxLength", 5000),
        ("string", "pattern", "unanchored"),
        ("string", "pattern", "^a$|^b$"),
        ("string", "pattern", r"^\S+$"),
        ("string", "pattern", "^(?!a).$"),
        ("string", "pattern", "^[ -~]+$"),
        ("string", "pattern", "^a{5000}$"),
        ("string", "pattern", "^*$"),
        ("string", "pattern", "^[z-a]$"),
        ("string", "pattern", "^(a$"),
        ("object", "$ref", "#"),
        ("number", "minimum", 0),
        ("array", "uniqueItems", True),
    ],
)
def test_a_keyword_that_cannot_hold_loosens_its_value_or_is_named(kind, keyword, value):
    def around(inner):
        return {"$defs": {"A": {"anyOf": [{"items": inner}]}}, "properties": {keyword: {"maxLength": 9}}}

    schema = around({"type": kind, keyword: value})
    assert fit_schema(schema, strict=False) == around({"type": kind})
    with pytest.raises(ApiError, match=re.escape(keyword)):
        fit_schema(schema, strict=True)


def test_a_pattern_is_not_scanned_past_its_first_unclosed_bracket(monkeypatch):
    """Each such bracket costs a scan of all that follows it."""
    found, scan = [], schema_subset._PATTERN_PART.finditer
    counting = SimpleNamespace(finditer=lambda text: (found.append(part) or part for part in scan(text)))
    monkeypatch.setattr(schema_subset, "_PATTERN_PART", counting)
    assert fit_schema({"type": "string", "pattern": f"^a{'[' * 50_000}$"}, strict=False) == {"type": "string"}
    assert len(found) == 2


def test_data_is_not_taken_for_a_schema():
    schema = {"const": {"pattern": "x", "title": True}, "enum": [True, {}], "additionalProperties": False}
    assert fit_schema(schema, strict=True) == schema


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"^(?:\d\.)+?[\d-]\w{1,2}$", "1.2.-a_"),
        (r"^[a-z\.\-]+\/é?\s.$", "a.-/é x"),
        (r"^[^@\s]+@[^@]*$", "me@here"),
        (r"^(a|b\])[$^]\$$", "b]^$"),
    ],
)
def test_a_fitted_pattern_allows_no_more_and_nothing_that_breaks_json(pattern, text):
    fitted = fit_schema({"pattern": pattern}, strict=True)["pattern"]
    assert not re.search(r"\\[^xU]|\(\?|[*+}]\?", fitted)
    assert re.fullmatch(fitted, text)

    @given(st.from_regex(fitted, fullmatch=True, alphabet=st.characters(codec="ascii") | st.just("é")))
    def check(example):
        assert re.fullmatch(pattern, example)
        assert json.loads(f'"{example}"') == example

    check()
