"""Deriving a format from a chat template, for the bundled families without their plugins and for made-up families."""

import json
from random import Random

import pytest

from tabby_core.api import (
    JSON,
    PYTHON,
    Call,
    Elements,
    Envelope,
    Id,
    Index,
    Keywords,
    Name,
    Object,
    Parameters,
    Spelling,
    ToolFormat,
    Wrapper,
)
from tabby_core.detection.derive import derive_format
from tabby_core.detection.derive.stated import stated_reasoning
from tabby_core.plugins.loading import Plugins
from tabby_core.syntax.writer import WrittenCall, write_reply
from tabby_core.testing import ScriptedBackend
from tabby_core.testing.formats.reading import comparable, read
from tabby_core.testing.formats.samples import tool_for
from tabby_core.testing.formats.stand_in import stand_in
from tests.core.authoring import templates
from tests.formats.bundled import FORMATS
from tests.support.client import calls_in, function_tool, served
from tests.support.inspection import read_model
from tests.support.models import PLAIN, model_folder

CALLS = [
    WrittenCall(
        "save-note", {"text": 'a "b"\n<c> & é', "zip": "007", "rank": 3, "meta": {"tags": ["x"], "on": True}}, "id0"
    ),
    WrittenCall("get_time", {}, "id1"),
]
UNREADABLE = templates.template("<c>{{ f.name }} {{ f.arguments.values() | join(' ') }}</c>")
TIDE = function_tool("tide", {"port": {"type": "string"}})


def assert_derived_format_reads(native):
    derived = derive_format(stand_in(native)).format
    calls = CALLS if native.parallel else CALLS[:1]
    content = "" if native.at_start and not native.lead.strip() else "One moment."
    thought = "Hm." if native.reasoning else ""
    text = (thought.join(native.reasoning) if thought else "") + write_reply(native, content, calls)
    reading = read(derived, list(text), [tool_for(call) for call in calls])
    assert reading.whole_calls == [comparable(call.name, call.arguments) for call in calls], (text, derived)
    assert (reading.reasoning, reading.content) == (thought, content), (text, derived)


@pytest.mark.parametrize("name", [name for name, format_ in FORMATS.items() if not format_.messages])
def test_a_bundled_family_is_derived(name):
    assert_derived_format_reads(FORMATS[name])


def random_format(random):
    words = iter(random.sample(["act", "run", "use", "do", "op", "fn", "arg", "val", "put", "say", "muse", "all"], 12))
    shape = random.choice([("<{}>", "</{}>"), ("<|{}_begin|>", "<|{}_end|>"), ("<|{}>", "<{}|>"), ("[{}]", "[/{}]")])
    gap = random.choice(["", "\n"])

    def tags():
        word = next(words)
        return tuple(tag.format(word.upper() if tag.startswith("[") else word) for tag in shape)

    (opener, closer), (middle, _), key, value = tags(), tags(), tags(), tags()
    raw = Spelling(raw_quote="<|q|>", bare_keys=True, compact=True, quotes_all=random.random() < 0.5)
    envelope = Envelope(random.choice(["name", "tool"]), random.choice(["arguments", "args", "input"]))
    inner = random.choice(
        [
            [envelope],
            [Name(), middle, envelope],
            [Name(), middle, Object(random.choice([JSON, PYTHON, raw]))],
            [Name(), "\n```json\n", Object(), "\n```"],
            [Id(), middle, Name(), key[0], Object()],
            [Index(1), middle, Name(prefix="tools."), key[0], Object()],
            [Name(), Keywords(random.choice([JSON, PYTHON]))],
            [Name(), middle + gap, Parameters(key, (value[0], value[1] + gap), cdata=random.random() < 0.3)],
            [Name(), middle, Parameters(('<p name="', '">'), ("", "</p>\n"), frame=gap)],
            [Name(), middle + gap, Elements(item=random.choice(["", "item"]), gap=gap)],
        ]
    )
    reasoning, answer = (tags() if random.random() < 0.5 else None for _ in range(2))
    if len(inner) <= 2 and random.random() < 0.6:
        marker = random.choice([(), (opener,)])
        wrapper = Wrapper((*marker, "["), ("]", *([closer] if marker else [])))
        return ToolFormat(
            "made_up", call=Call(*inner), wrapper=wrapper, separator=", ", at_start=not marker, reasoning=reasoning
        )
    outer = tags()
    wrapper = Wrapper((outer[0] + gap,), (gap + outer[1],)) if random.random() < 0.5 else None
    call = Call(opener, *inner, closer)
    return ToolFormat("made_up", call=call, wrapper=wrapper, separator=gap, reasoning=reasoning, answer=answer)


@pytest.mark.parametrize("seed", range(80))
def test_a_made_up_family_is_derived(seed):
    assert_derived_format_reads(random_format(Random(seed)))


def test_an_installed_format_outranks_a_derived_one(tmp_path):
    folder = model_folder(tmp_path)
    installed, derived = (read_model(folder, Plugins(only)).chat.style for only in (["hermes"], []))
    assert (installed.format.name, installed.is_derived) == ("hermes", False)
    assert (derived.format.name, derived.is_derived) == ("derived", True)
    assert "derived from the template" in derived.summary()


@pytest.mark.parametrize(
    ("instruction", "output"),
    [
        (
            'Reply with <act>{"tool": <name>, "args": <object>}</act>',
            '<act>{"tool": "tide", "args": {"port": "Ayr"}}</act>',
        ),
        (
            'Say invoke[{"name": NAME, "arguments": ARGS}, ...]',
            'invoke[{"name": "tide", "arguments": {"port": "Ayr"}}]',
        ),
        ("Answer as [name1(key=value), name2()]", '[tide(port="Ayr")]'),
    ],
    ids=["tags", "word", "python"],
)
def test_a_syntax_that_is_only_described_is_served(tmp_path, instruction, output):
    template = "{% if tools %}{{ tools | tojson }}\n" + instruction + "\n{% endif %}" + PLAIN
    backend = ScriptedBackend(output)
    with served(
        {"model": {"model_name": model_folder(tmp_path, template=template), "backend": "scripted"}}, backend
    ) as client:
        assert calls_in(client.chat(tools=[TIDE])) == [("tide", {"port": "Ayr"})]


@pytest.mark.parametrize(
    "stated",
    [
        {
            "response_template": {
                "fields": {
                    "thinking": {"open": "<mull>", "close": "</mull>"},
                    "tool_calls": {
                        "open_pattern": r"\s*<\|go\|>",
                        "close": "<|stop|>",
                        "repeats": True,
                        "content": "json",
                    },
                }
            }
        },
        {
            "response_schema": {
                "x-regex": r"^(?:<mull>\n?(?P<thinking>.+?)\n?</mull>\s*)?(?P<tool_calls>.*)",
                "properties": {
                    "tool_calls": {"x-regex-iterator": r"<\|go\|>\s*(.+?)\s*<\|stop\|>", "items": {"x-parser": "json"}}
                },
            }
        },
    ],
    ids=["template", "schema"],
)
def test_what_the_tokenizer_s_config_states_is_evidence(tmp_path, stated):
    folder = model_folder(tmp_path, template="{{ tools | tojson }}" + PLAIN)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | stated))
    style = read_model(folder).chat.style
    reading = read(style.format, '<mull>Hm.</mull><|go|>{"name": "tide", "arguments": {}}<|stop|>', None)
    assert (style.tags, reading.whole_calls, reading.content) == (("<mull>", "</mull>"), [("tide", "{}")], "")


def test_a_statement_of_an_unknown_shape_is_no_evidence():
    assert stated_reasoning({"fields": {"thinking": {"open": 3, "close_pattern": "(a|b)"}}, "x-regex": ["x"]}) is None


def test_a_template_whose_calls_cannot_be_read_is_never_taught_the_fallback(tmp_path, caplog):
    folder = model_folder(tmp_path, template=UNREADABLE.replace("tools", "nothing"))
    style = read_model(folder).chat.style
    assert (style.format, style.unmatched) == (None, True)
    assert "<c>probe_lookup Qfirst 731" in style.unread_probe
    with served({"model": {"model_name": folder, "backend": "scripted"}}, ScriptedBackend("Hm.")) as client:
        client.chat(tools=[TIDE])
    assert any("A request has tools" in message and "new-plugin" in message for message in caplog.messages)
