"""A literal that follows the name may begin with a mark that other formats allow inside a name."""

import pytest

from tabby_core.api import Call, Name, Object, ToolFormat
from tabby_core.testing.formats.reading import read


@pytest.mark.parametrize("literal", [*".:/@+#$", "::", "->", "|"])
def test_the_name_ends_at_the_literal(literal):
    format_ = ToolFormat("made_up", call=Call("<do>", Name(), literal, Object(), "</do>"))
    reading = read(format_, f'<do>get_tide{literal}{{"port": "Brest"}}</do>', None)
    assert reading.whole_calls == [("get_tide", '{"port": "Brest"}')]
