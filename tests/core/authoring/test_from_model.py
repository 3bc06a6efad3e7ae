"""Proposing a tool format from a chat template, and writing it as Python source."""

import json

import httpx
import pytest

from tabby_core import api
from tabby_core.cli.new_plugin.from_model import propose_format
from tabby_core.cli.new_plugin.source import Source
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.models.files.folder import read_facts
from tabby_core.parsing import parse
from tabby_core.prompt.probe import Probe
from tabby_core.prompt.template import ChatTemplate
from tabby_core.testing import ScriptedBackend, serve
from tabby_core.testing.formats.stand_in import detect_model
from tests.core.authoring import templates
from tests.formats.bundled import FORMATS
from tests.support.files import SHARED, needs_shared, shared_models
from tests.support.inspection import shared_model
from tests.support.models import PLAIN, model_folder

REGULAR = ("hermes", "glm4_5", "qwen3_coder", "minimax_m2", "deepseek_v4", "deepseek_v41", "hy3")
PRINTS_NO_CALLS = ("SmolLM3-3B",)
MODELS = [
    row["model"]
    for row in shared_models()
    if (row["tool_format"] in REGULAR or row["model"].startswith("DeepSeek-V3")) and row["model"] not in PRINTS_NO_CALLS
]


def proposal(source, named_tokens=None):
    facts = api.ModelFacts(named_tokens=named_tokens or {})
    return propose_format("drafted", Specimens(Probe(ChatTemplate(source, facts.named_tokens)), facts))


def calls_in(text, format_, tools=None):
    return [(call.name, json.loads(call.arguments)) for call in parse(text, format_, tools).calls]


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (templates.JSON_BODY, '<acts><use>tide<with>{"port": "Ayr", "days": 2}</use></acts>'),
        (templates.JOINED_TEXT, '<do>tide<args>{"port": "Ayr", "days": 2}</do>'),
        (templates.ENVELOPE, '<act>{"tool": "tide", "input": {"port": "Ayr", "days": 2}}</act>'),
        (templates.TAGGED, "<run tool='tide'><set key='port'>Ayr</set><set key='days'>2</set></run>"),
        (templates.KEYWORDS, '<py>tide(port="Ayr", days=2)</py>'),
    ],
    ids=["json", "joined", "envelope", "tagged", "keywords"],
)
def test_each_shape_is_drafted(source, output):
    drafted = proposal(source)
    assert calls_in(output * 2, drafted.format) == [("tide", {"port": "Ayr", "days": 2})] * 2
    assert (drafted.format.stop_tokens, drafted.doubts) == (("<|im_end|>",), [])


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (PLAIN, ["neither prints past calls"]),
        (templates.template("<c>{{ call.id }}<a>{{ f.arguments | tojson }}</c>"), ["<c>probe0001<a>", "tool's name"]),
        (templates.template("<c>{{ f.name }} {{ f.arguments | join(' ') }}</c>"), ["Qa Qb", "in a known shape"]),
    ],
    ids=["no calls", "no name", "no values"],
)
def test_a_failure_says_what_was_found_and_what_is_missing(source, said):
    with pytest.raises(api.SetupError) as failure:
        proposal(source)
    assert all(words in str(failure.value) for words in said), failure.value


def test_a_template_that_escapes_nothing_is_doubted():
    unescaped = templates.KEYWORDS.replace(
        "value | tojson", "'\"' ~ value ~ '\"' if value is string else value | tojson"
    )
    (doubt,) = proposal(unescaped).doubts
    assert "escapes nothing" in doubt


@pytest.mark.parametrize("name", [name for name, format_ in FORMATS.items() if not (format_.ids or format_.templates)])
def test_source_evaluates_to_the_description(name):
    source = Source(FORMATS[name])
    again = eval(source.text, {word: getattr(api, word) for word in source.imports})
    assert vars(again) == vars(FORMATS[name])


def test_a_template_that_joins_arguments_to_text_gets_past_calls(tmp_path):
    class Plugin:
        @api.hookimpl
        def tabby_tool_formats(self):
            return [proposal(templates.JOINED_TEXT).format]

    backend = ScriptedBackend("At six.")
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Ayr"}'}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "6"},
    ]
    model = {"model_name": model_folder(tmp_path, template=templates.JOINED_TEXT), "backend": "scripted"}
    with serve({"model": model}, plugins=[backend, Plugin()], only=[]) as server:
        httpx.post(f"{server.url}/v1/chat/completions", json={"messages": messages}).raise_for_status()
    assert '<do>tide<args>{"port": "Ayr"}</do>' in backend.jobs[-1].prompt


@needs_shared
@pytest.mark.parametrize("model", MODELS)
def test_a_real_models_proposal_is_detected_and_reads_its_output(model):
    folder = SHARED / "models" / model
    facts = read_facts(folder)
    drafted = proposal(shared_model(model).chat.source, facts.named_tokens)
    assert not drafted.doubts
    own = detect_model(facts, FORMATS.values())
    assert (
        detect_model(facts, [drafted.format, *(other for other in FORMATS.values() if other is not own)])
        is drafted.format
    )
    cases = map(json.loads, (SHARED / "cases" / "rendered.jsonl").read_text().split("\n")[:-1])
    for case in (case for case in cases if case["model"] == model and own):
        tools = case["request"].get("tools") or []
        assert calls_in(case["output"], drafted.format, tools) == calls_in(case["output"], own, tools), case["id"]
