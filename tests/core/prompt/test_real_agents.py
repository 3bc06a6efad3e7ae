"""What agents need from every real template: effort levels, visible schema rules, and a stable prompt prefix."""

import json

import pytest

from tabby_core.api import Message, Tool, ToolCall
from tabby_core.prompt.effort import LEVELS
from tabby_core.prompt.hidden_rules import HEADING
from tabby_core.prompt.past_calls import Generated
from tests.support.files import needs_shared, shared_models
from tests.support.inspection import TIDE, calling, prompt_of, read_model, result, shared_model, user
from tests.support.models import PLAIN, model_folder

MODELS = [row["model"] for row in shared_models()]
EDIT = {"type": "object", "properties": {"old_text": {"type": "string"}, "new_text": {"type": "string"}}}
RICH = {
    "type": "object",
    "properties": {
        "unit": {"anyOf": [{"type": "string", "enum": ["kelvin", "rankine"]}, {"type": "null"}]},
        "edits": {"type": "array", "items": EDIT, "maxItems": 417},
        "code": {"type": "string", "pattern": "^[A-Z]+xyz$"},
        "count": {"type": "integer", "minimum": 731},
    },
    "oneOf": [{"properties": {key: {"type": "string"}}, "required": [key]} for key in ("by_isbn", "by_title")],
}
RAISES = "{% if reasoning_effort | default('low') not in KNOWN %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            RAISES.replace("KNOWN", "['low', 'medium', 'xhigh']") + "{{ reasoning_effort }}",
            "low low low medium xhigh xhigh xhigh",
        ),
        (
            RAISES.replace("KNOWN", "['no_think', 'low', 'high']") + "{{ reasoning_effort }}",
            "no_think low low high high high high",
        ),
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        ("{{ 'most' if reasoning_effort == 'max' else 'usual' }}", "usual usual usual usual usual most most"),
    ],
    ids=["raises", "has a level for off", "prints any word", "named default", "unnamed default"],
)
def test_a_level_becomes_the_template_s_nearest(tmp_path, template, expected):
    model = read_model(model_folder(tmp_path, template=f"{template} |{PLAIN}"))
    prompts = [prompt_of(model, user("Hi"), reasoning_effort=level) for level in ("none", *LEVELS)]
    assert [prompt.partition(" |")[0] for prompt in prompts] == expected.split()


@needs_shared
@pytest.mark.parametrize("name", MODELS)
def test_no_level_is_refused(name):
    for thinking in (None, True, False):
        for level in ("none", *LEVELS):
            assert "Hi" in prompt_of(shared_model(name), user("Hi"), thinking=thinking, reasoning_effort=level)


@needs_shared
@pytest.mark.parametrize("name", ["Hy3", "Mistral-Small-4-119B-2603"])
def test_the_switch_works_where_it_is_a_level(name):
    on, off = (prompt_of(shared_model(name), user("Hi"), thinking=thinking) for thinking in (True, False))
    assert on == prompt_of(shared_model(name), user("Hi"), reasoning_effort="high") != off


@needs_shared
@pytest.mark.parametrize("name", MODELS)
def test_the_prompt_shows_all_that_the_grammar_enforces(name):
    prompt = prompt_of(shared_model(name), user("Hi"), tools=(Tool("act", "Acts.", RICH),))
    words = ("kelvin", "rankine", "old_text", "new_text", "417", "xyz", "731", "by_isbn", "by_title")
    assert [word for word in words if word not in prompt] == []
    assert HEADING not in prompt_of(shared_model(name), user("Hi"), tools=(TIDE,))


@needs_shared
@pytest.mark.parametrize("name", MODELS)
def test_a_system_message_in_a_tool_loop_changes_nothing_before_it(name):
    def prompt(steps, *, notes):
        messages = [Message("system", "Work."), user("Go.")]
        for step in range(steps):
            id_ = f"call0000{step}"
            messages += [calling((id_, '{"port": "Cork"}'), reasoning=f"THOUGHT{step}"), result(id_, f"RESULT{step}")]
            messages += [Message("system", f"NOTE{step}")] * notes
        return prompt_of(shared_model(name), *messages, tools=(TIDE,), thinking=True)

    plain, noted = prompt(2, notes=False), prompt(2, notes=True)
    assert noted.partition("RESULT0")[0] == plain.partition("RESULT0")[0]
    assert noted.index("RESULT0") < noted.index("NOTE0") < noted.index("RESULT1") < noted.index("NOTE1")
    assert ("THOUGHT1" in noted) == ("THOUGHT1" in plain)


@pytest.mark.parametrize(
    ("returned", "is_as_generated"),
    [
        ({"edits": [{"old": "a", "all": False}], "note": None, "depth": 1}, True),
        ({"edits": [{"old": "a"}]}, True),
        ({"edits": [{"old": "a", "all": True}], "depth": 1}, False),
        ({"edits": [{"old": "b"}], "depth": 1}, False),
    ],
)
def test_a_default_that_a_client_adds_or_drops_leaves_a_past_call_as_it_was(tmp_path, returned, is_as_generated):
    schema = {
        "properties": {"edits": {"items": {"$ref": "#/$defs/Edit"}}, "depth": {"default": 1}, "note": {}},
        "$defs": {"Edit": {"properties": {"old": {}, "all": {"default": False}}}},
    }
    model, generated = read_model(model_folder(tmp_path)), '{"edits": [{"old": "a"}], "depth": 1}'
    model.chat.past_calls.remember(Generated((ToolCall("id", TIDE.name, generated),), "", ""))
    messages = (user("Go."), calling(("id", json.dumps(returned))), result("id", "Done."))
    prompt = prompt_of(model, *messages, tools=(Tool(TIDE.name, "", schema),))
    assert (generated if is_as_generated else json.dumps(returned)) in prompt
