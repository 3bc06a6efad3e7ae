"""Tests that a custom tool's grammar is either enforced, or refused with an error that names the tool."""

import math
import time
import tracemalloc

import pytest

from tabby_core.syntax.grammar.patterns import may_match
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_plugins.common.custom_tools.lark_pattern import lark_to_pattern
from tabby_plugins.common.custom_tools.lark_syntax import LarkError
from tests.formats.bundled import FORMATS
from tests.support.client import served
from tests.support.models import PLAIN, model_folder
from tests.support.puppet import PuppetBackend

EDITS = """\
start: "@edit" LF file+ "@end" LF?  // a patch
file: "File: " /(.+)/ LF change*
change: ("+" | "-" | " ") /(.*)/ LF -> line
    | "@@" LF

%import common.LF
"""
EDIT = '@edit\nFile: a b.html\n+<p class="x">é\\n</p>\n@@\n-\n@end\n'
SUMS = """\
?start: sum
sum: product | sum ("+" | "-") product
product: atom | atom "*" product
atom: NUMBER | "(" sum ")"
%import common (NUMBER, WS_INLINE)
%ignore WS_INLINE
"""


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (EDITS, [EDIT, "@edit\nFile: a\n@end"], ["@edit\n@end", EDIT + "more", EDIT.replace("+", "*")]),
        (SUMS, ["1", " 1 + 2.5*(3 - (4))", "1" + "+1" * 50], ["", "1 2", "(1", "1 +"]),
        ('start: "a"~2..3 ["b"i] ("0".."9")~2', ["aa12", "aaaB00"], ["a12", "aaaa12", "aab1"]),
        ('start: WORD (" " WORD){0,1}\nWORD.2: /[a-c\\/]+/i', ["a/B c"], ["a b c", "d"]),
        (r'start: "\x41\t\"\d"', ['A\t"\\d'], ['A\t"1']),
        ('\nstart: "a"\r\n \r\n\n  | B\n\n\nB: "b"\n\n', ["a", "b"], ["ab"]),
    ],
    ids=["patch", "recursion", "repeats", "terminals", "escapes", "blank lines"],
)
def test_the_pattern_takes_what_the_grammar_does(grammar, valid, invalid):
    pattern = lark_to_pattern(grammar, math.inf)
    assert [text for text in valid + invalid if may_match(pattern, text)] == valid


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: missing" + "\n" * 60_000, "does not define"),
        ("start: " + '"\\' * 30_000, "not closed"),
        ("start: " + "/\\" * 30_000, "not closed"),
        ("start: " + "a " * 5000 + "\na: " + "|".join(['"x"'] * 3000), "too long"),
    ],
    ids=["blank lines", "open strings", "open patterns", "a wide rule"],
)
def test_a_long_grammar_keeps_to_its_deadline(grammar, cause):
    started = time.thread_time()
    with pytest.raises(LarkError, match=cause):
        lark_to_pattern(grammar, started + 1)
    assert time.thread_time() - started < 3


def test_many_uses_of_a_long_rule_do_not_fill_the_memory():
    grammar = "start: " + "a " * 2000 + f"\na: /{'x' * 45_000}/"
    tracemalloc.start()
    try:
        with pytest.raises(LarkError, match="too large"):
            lark_to_pattern(grammar, math.inf)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000_000


@pytest.fixture(scope="module")
def puppet():
    return PuppetBackend()


@pytest.fixture(scope="module")
def respond(puppet, tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("models"), template=PLAIN, tokenizer=True)
    names = ("hermes", "qwen3_coder", "gemma4", "lfm2")
    models = [{"model_name": folder, "alias": name, "tool_format": name, "backend": "puppet"} for name in names]
    with served({"models": models}, puppet) as client:

        def post(syntax, definition, model="hermes", text=""):
            puppet.wish = write_calls(FORMATS[model], [WrittenCall("edit", {"input": text})])
            format_ = {"type": "grammar", "syntax": syntax, "definition": definition}
            body = {"model": model, "input": "Hi", "tools": [{"type": "custom", "name": "edit", "format": format_}]}
            return client.post("/v1/responses", json=body | {"parallel_tool_calls": False, "max_output_tokens": 300})

        yield post


@pytest.mark.parametrize("model", ["hermes", "qwen3_coder", "gemma4", "lfm2"])
def test_a_tool_s_input_is_held_to_its_grammar(respond, puppet, model):
    assert respond("lark", EDITS, model, EDIT).json()["output"][0]["input"] == EDIT
    assert not puppet.fought
    assert respond("lark", 'start: "yes" | "no"', model, "never").json()["output"][0]["input"] == "no"
    assert respond("regex", "^ab?c$", model, "abd").json()["output"][0]["input"] == "abc"


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "start: HUNK+", "'HUNK'"),
        ("lark", 'start: "a" (', "where"),
        ("lark", 'start: "a" \\', "where"),
        ("lark", 'start: "a" start "b"', "no text satisfies"),
        ("lark", "%import os.path\nstart: path", "common"),
        ("lark", "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"', "too large"),
        ("lark", "start: /a(?=b)/", "pattern"),
        ("regex", "(?!a).*", "pattern"),
    ],
    ids=range(8),
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_name(respond, syntax, definition, cause):
    response = respond(syntax, definition)
    assert response.status_code == 400
    assert "'edit'" in response.json()["error"]["message"]
    assert cause in response.json()["error"]["message"]
