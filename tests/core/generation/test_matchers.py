"""A matcher that fails costs no other request its masks, and a rewind costs what it takes back."""

import pytest
from llguidance import LLParserLimits

from tabby_core.api import Tool
from tabby_core.generation.enforce.controller import RESTART_INTERVAL
from tabby_core.models.files.tokenizer import JsonTokenizer
from tabby_core.syntax.grammar import matcher as matchers
from tabby_core.syntax.grammar.branches import Flattener
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.parser.reply import Parser
from tests.formats.bundled import FORMATS
from tests.support.client import calls_in, function_tool, served
from tests.support.conversations import agent_tools
from tests.support.models import model_folder
from tests.support.puppet import PuppetBackend

NOTE = function_tool("note", {"text": {"type": "string"}}, ["text"])


@pytest.fixture(scope="module")
def puppet():
    return PuppetBackend()


@pytest.fixture(scope="module")
def client(puppet, tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("models"), tokenizer=True)
    with served({"model": {"model_name": folder, "backend": "puppet"}}, puppet) as client:
        yield client


def test_a_call_that_the_model_begins_among_1024_tools_compiles_no_schema(client, puppet, monkeypatch):
    monkeypatch.delattr(Flattener, "branches")
    puppet.wish = '<tool_call>\n{"name": "tool_1023", "arguments": {"path": "a", "mode": "mode_7"}}\n</tool_call>'
    ((name, arguments),) = calls_in(client.chat(tools=agent_tools(1024), parallel_tool_calls=False))
    assert (name, arguments["mode"]) == ("tool_1023", "mode_7")


def test_a_lexer_that_runs_out_of_fuel_is_an_error_and_is_not_reused(smollm2, monkeypatch):
    compiler = GrammarCompiler(JsonTokenizer(smollm2 / "tokenizer.json"), [2], ())
    source = masked_calls(
        FORMATS["hermes"],
        [Tool("t12", parameters={"properties": {"a": {"pattern": "(a|b)*a(a|b){12}$"}}})],
        parallel=False,
    )

    def follow(grammar):
        matcher = grammar.matcher()
        for token_id in compiler.encode('<tool_call>\n{"name": "t12", "arguments": {"a": "abaabbabbaababbb'):
            matcher.mask()
            assert matcher.consume([token_id])

    with monkeypatch.context() as patch:
        patch.setattr(matchers, "LIMITS", LLParserLimits(step_lexer_fuel=2_000))
        grammar = compiler.compile("key", lambda: source)
        with pytest.raises(GrammarError):
            follow(grammar)
    follow(compiler.compile("key", lambda: source))
    assert compiler.after(grammar, '<tool_call>\n{"name": "zebra') is None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_rewind_restores_the_masks_and_replays_only_a_few_tokens(client, puppet, monkeypatch, choice):
    words = "so on and " * 60
    call = f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{words}"}}}}\n</tool_call>'
    puppet.wish = f"<think>{words}</think>{words if choice == 'auto' else ''}{call}\n{call}"
    client.chat(tools=[NOTE], tool_choice=choice)
    assert not puppet.fought
    controller = puppet.job.controller
    tokens, masks = controller._accepted[:-1], []
    controller.rewind(len(tokens) + 1)
    for token in tokens:
        masks.append(controller.mask())
        controller.accept(token)

    replayed, accept = [], controller.accept
    monkeypatch.setattr(controller, "accept", lambda token: replayed.append(token) or accept(token))
    for mask in reversed(masks):
        replayed.clear()
        controller.rewind(1)
        assert controller.mask() == mask
        assert len(replayed) < 2 * RESTART_INTERVAL


def test_a_long_reply_prefix_is_read_in_few_pieces(client, puppet, monkeypatch):
    pieces, feed = [], Parser.feed
    monkeypatch.setattr(Parser, "feed", lambda parser, text: pieces.append(text) or feed(parser, text))
    puppet.wish = " the end."
    assert client.chat(tools=[NOTE], response_prefix="word " * 20_000)["message"]["content"] == " the end."
    assert len(pieces) < 100
