import pytest

from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.recent import RecentSuggestions


@pytest.mark.parametrize(
    ("scope", "settings", "prefix", "suffix", "rest"),
    [
        ("ann", b"", "x = on", "\n", "e\ny = two"),
        ("ann", b"", "x = one\ny", "\n", " = two"),
        ("ann", b"", "x = ", "\n", ""),
        ("ann", b"", "x = one\ny = two", "\n", ""),
        ("ann", b"", "x = of", "\n", ""),
        ("ann", b"", "z = on", "\n", ""),
        ("ann", b"", "x = on", ")\n", ""),
        ("ann", b"other", "x = on", "\n", ""),
        ("bob", b"", "x = on", "\n", ""),
    ],
)
def test_only_the_same_key_at_the_same_place_gets_the_rest(scope, settings, prefix, suffix, rest):
    recent = RecentSuggestions()
    recent.add("ann", b"", Cursor("x = ", "\n"), "one\ny = two")
    assert recent.rest(scope, settings, Cursor(prefix, suffix)) == rest
