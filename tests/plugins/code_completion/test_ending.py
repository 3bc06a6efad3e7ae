"""Where a suggestion ends. In each file, | marks the cursor."""

import pytest

from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.ending import Ending

IN_A_LINE = [
    ("f(|)", "a, b)", "a, b"),
    ("f(|)", "g(a)", "g(a)"),
    ("f(|)", "g(a))", "g(a)"),
    ("f(|)", "a) + 1", "a"),
    ("f(|)", '")", a)', '")", a'),
    ("f(g(|)", "a))", "a)"),
    ("f(g(|))", "a), b)", "a"),
    ("def f(|):", "a, b):\n    pass", "a, b"),
    ("f(|, b)", "a, b)", "a"),
    ('print("|")', 'it (is) \\"so\\"", end)', 'it (is) \\"so\\"'),
    ("x = |;", "y + 1; // why", "y + 1"),
    ("x = | + count", "total + count", "total"),
    ("x = |e_count", "value", "value"),
    ("x = {|}", "\n    a,\n}", ""),
    ("    |f()", "await f()\n    g()", "await "),
]
AT_A_LINE_S_END = [
    # The suggestion meets the file.
    ("    |\n    return x", "x = 1\n    return x\n    more", "x = 1"),
    ("    |\n\n    return x", "return x", ""),
    ("if (a) {|\n}", "\n  if (b) {\n    c;\n  }\n}", "\n  if (b) {\n    c;\n  }"),
    # It leaves its scope.
    (
        "def f():\n    |",
        "a\n\n    if a:\n        b\n    return a\n\ndef g():",
        "a\n\n    if a:\n        b\n    return a",
    ),
    ("def f():|", "\n    a\n\n    b\ndef g():", "\n    a\n\n    b"),
    ("    |", "def m(self):\n        a\n\n    def n(self):", "def m(self):\n        a"),
    ("\tif (|", "a) {\n\t\tb;\n\t} else {\n\t\tc;\n\t}\n\td;", "a) {\n\t\tb;\n\t} else {\n\t\tc;\n\t}"),
    ("|", "import a\nimport b\n\nx = 1", "import a\nimport b"),
    ("    return a|", "\n\ndef g():", ""),
    ("x = |", "1\n\n", "1"),
    # Whole lines go above the cursor's.
    ("|    return x", "    y = x\n", "    y = x\n"),
    ("    |x += 1", "y = x\n    x += 1\n", "y = x\n    "),
    # The file's line endings are kept.
    ("a\r\n|\r\n", "b\nc\r\nd", "b\r\nc\r\nd"),
]


def kept_of(file, output, size, least_indent=0):
    ending, kept = Ending(Cursor.between(*file.split("|")), least_indent, lambda _text: None), ""
    for start in range(0, len(output), size):
        kept += "" if ending.has_ended else ending.feed(output[start : start + size])
    return kept if ending.has_ended else kept + ending.finish(cut_off=False)


@pytest.mark.parametrize(("file", "output", "kept"), IN_A_LINE + AT_A_LINE_S_END)
def test_it_ends_at_the_same_place_however_the_output_arrives(file, output, kept):
    assert {kept_of(file, output, size) for size in range(1, len(output) + 1)} == {kept}


def test_a_least_indent_ends_it_at_a_new_line_but_not_at_a_blank_one():
    assert kept_of("|", "a\n  b\n\n    c\n d\n  e", 1, least_indent=2) == "a\n  b\n\n    c"


def test_it_does_not_wait_for_the_end_of_a_line_that_leaves_the_scope():
    ending = Ending(Cursor.between("    ", ""), 0, lambda _text: None)
    assert (ending.feed("a\ndef other"), ending.has_ended) == ("a", True)
