"""Reading a client's pattern."""

import pytest

from tabby_core.syntax.grammar.patterns import MAX_PATTERN_ATOMS_IN_A_ROW, why_too_large


@pytest.mark.parametrize("opener", ["[", r"\p{"])
def test_an_unclosed_bracket_takes_the_rest_so_that_no_later_one_is_scanned(opener):
    assert "parts in a row" in why_too_large("a" * (MAX_PATTERN_ATOMS_IN_A_ROW + 1))
    assert why_too_large(f"{opener}a" * (MAX_PATTERN_ATOMS_IN_A_ROW + 1)) == ""
