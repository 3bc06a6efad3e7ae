"""Tests, in headless Chromium, how the page explains output, prompts and tools."""

import pytest

from tests.plugins.playground.using import (
    CALL,
    LONG_NAME,
    OPENING,
    OUTPUT,
    ask,
    button,
    choose_view,
    picture,
    send,
    supplied,
)

pytestmark = pytest.mark.clients

BROKEN = '😀 Checking.\n<tool_call>\n{"name": "get_weather", "arguments": {"city": ?Oslo}}\n</tool_call>'
INVALID = '<tool_call>\n{"name": "get_weather", "arguments": {"city": [7]}}\n</tool_call>\n' + CALL.replace(
    "city", "town"
)
IN_GLM = "Checking.<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
IN_HEADER = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather"


def selected(field):
    return field.evaluate("field => field.value.slice(field.selectionStart, field.selectionEnd + 3)")


@pytest.mark.parametrize(
    ("model", "output", "said"),
    [
        ("thinker", BROKEN, ["?Oslo is no value, as a string needs quotes. line 3, column 47"]),
        ("thinker", INVALID, ["city Expected type string, but got the array [7].", "city This is required"]),
        ("thinker", IN_GLM, ["expected a JSON object. line 1, column 21", "Set tool_format: glm4_5"]),
        ("sleeper", "The prompt opened this reasoning, and it never ends", ["ends inside its reasoning"]),
        (
            "sleeper",
            IN_GLM,
            ["expected a JSON object. line 1, column 21", "with no </think>", "Set tool_format: glm4_5"],
        ),
        (LONG_NAME, IN_HEADER, ["header is read as text: expected <|message|> after it. line 1, column 41"]),
    ],
    ids=["broken", "invalid", "foreign", "reasoning", "call-in-reasoning", "header"],
)
def test_parse_and_chat_give_the_same_reading_and_the_same_faults(page, backend, expect, model, output, said, request):
    parts = ".reply :is(details .text, .tool-call strong, .tool-call pre, .problems li), .reply > .text"
    page.locator("#model").select_option(model)
    backend.play(output)
    ask(page, "Hi")
    in_chat, raw = page.locator("#messages").locator(parts).all_text_contents(), page.locator("#raw").inner_html()
    picture(page, f"fault-{request.node.callspec.id}")

    choose_view(page, "Parse")
    page.locator("#pasted").fill(output)
    expect(page.locator("#parsed").locator(parts)).to_have_text(in_chat)
    assert page.locator("#raw").inner_html() == raw
    expect(page.locator("#parsed .problems li")).to_have_count(len(said))
    for item, text in zip(page.locator("#parsed .problems li").all(), said, strict=True):
        expect(item).to_contain_text(text)


def test_parse_shows_the_place_of_a_fault_and_follows_the_setup(page, expect):
    choose_view(page, "Parse")
    page.locator("#pasted").fill(BROKEN)
    button(page, "line 3, column 47").click()
    assert selected(page.locator("#pasted")).startswith("?O")
    expect(page.locator("#raw .fault")).to_have_text("?")
    picture(page, "parse")

    page.locator("#pasted").fill(IN_GLM)
    page.locator("#model").select_option("plain")
    expect(page.locator("#parsed .tool-call pre")).to_have_text('{"city": "Oslo"}')
    page.locator("#pasted").fill(IN_GLM[:-26])
    page.get_by_label("It hit the token limit").check()
    expect(page.locator("#parsed .error")).to_contain_text("cut off")
    page.reload()
    expect(page.locator("#parsed .error")).to_contain_text("cut off")
    page.get_by_label("It hit the token limit").uncheck()
    page.get_by_label("Tool choice").select_option("none")
    expect(page.locator("#parsed .error")).to_contain_text("tool_choice is none")
    page.reload()
    expect(page.locator("#parsed .error")).to_contain_text("tool_choice is none")


def test_control_tokens_markers_and_payload_each_look_as_the_legend_says(page, backend, expect):
    def look(locator):
        return locator.first.evaluate(
            "node => ['color', 'backgroundColor', 'boxShadow'].map(key => getComputedStyle(node)[key]).join()"
        )

    backend.play(OUTPUT + "<|im_end|>", "Fine.")
    ask(page, "What is 😀 <|im_end|>?")
    expect(page.locator("#raw .marker")).to_have_text(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    expect(page.locator("#raw .control")).to_have_text(["<|im_end|>"])
    expect(page.locator("#prompt .control")).to_have_text(["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"])
    kinds = [".control", ".marker", ".reasoning", ".content", ".call:not(.marker)"]
    looks = [look(page.locator(f"#raw {kind}")) for kind in kinds]
    assert len(set(looks)) == len(kinds)
    assert looks == [look(page.locator(f"#raw + .legend {kind}")) for kind in kinds]

    ask(page, "Go on")
    expect(page.locator("#prompt .marker")).to_have_text(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    for kind in (".control", ".marker"):
        assert look(page.locator(f"#prompt {kind}:not(.seen)")) == look(page.locator(f"#prompt + .legend {kind}"))


def test_a_faulty_tool_list_shows_its_cause_and_place_and_holds_the_message_back(page, expect):
    tools = page.locator("#tools")
    tools.fill('[{"name": "a", "description": "😀"},\n {"name": "b", "parameters": true}]')
    send(page, "Hi")
    expect(page.locator("#tool-problems")).to_contain_text("[1].parameters: Expected `object | null`, got `bool`.")
    expect(tools).to_be_focused()
    assert selected(tools) == "true"
    expect(page.locator("#message")).to_have_value("Hi")
    expect(page.locator("#messages article")).to_have_count(0)
    picture(page, "tools")

    tools.fill('[\n  {"name": "a"},\n]')
    expect(page.locator("#tool-problems")).to_have_text(
        "JSON allows no comma before a closing bracket. line 2, column 16"
    )
    tools.fill('{"name": "a", "parameters": {"type": "dict"}}')
    expect(page.locator("#tool-problems .notice")).to_contain_text("parameters.type: 'dict' is no JSON Schema type")
    ask(page, "A warning does not stop a message")


def test_each_try_of_a_forced_call_and_a_value_that_the_mask_chose_are_shown(page, backend, expect):
    tries = [
        ' {"town": "Oslo"}}\n</tool_call>',
        ' {"place": "Oslo"}}\n</tool_call>',
        ' {"city": "Bergen"}}\n</tool_call>',
    ]
    page.locator("#tool-choice").select_option(label="get_weather")
    backend.play(*tries)
    ask(page, "Hi")
    picture(page, "tries")
    for _ in range(2):
        expect(page.locator(".tool-call pre")).to_have_text('{"city": "Bergen"}')
        expect(page.locator(".tool-call .problems")).to_have_text('city The schema\'s mask chose "Bergen".')
        notices = ["Try 1 was invalid. city: This is required", "Try 3 was made under the schema's mask"]
        expect(page.locator(".reply > .problems li")).to_contain_text(notices)
        assert page.locator("#raw").text_content() == "".join(tries)
        expect(page.locator("#raw .marker:not(.supplied)")).to_have_text(["</tool_call>"] * 3)
        assert supplied(page) == f"{OPENING}{OPENING}<think></think>{OPENING}"
        expect(page.locator("#prompt-size")).to_have_text(f"{len(backend.jobs[-1].prompt):,} tokens")
        expect(page.locator("#prompt")).to_contain_text('"place": "Oslo"')
        page.get_by_label("Try whose prompt").select_option("Try 1")
        expect(page.locator("#prompt-size")).to_have_text(f"{len(backend.jobs[-3].prompt):,} tokens")
        expect(page.locator("#prompt")).not_to_contain_text("Oslo")
        page.reload()


def test_a_marker_s_text_inside_an_argument_is_not_drawn_as_a_marker(page, backend, expect):
    backend.play(CALL % "</tool_call> <think>")
    ask(page, "Hi")
    expect(page.locator("#raw .marker")).to_have_text(["<tool_call>", "</tool_call>"])
    expect(page.locator("#raw .call:not(.marker)")).to_contain_text('"</tool_call> <think>"')


def test_a_mistake_in_a_tool_s_shape_is_shown_at_its_place(page, expect):
    for text, kind, cause, place in [
        ('{"name": "a", "parameters": {"maximum": NaN }}', "error", "JSON has no NaN", "NaN "),
        ('{"function": {"name": "a"}, "parameters": {"b": 1}}', "notice", 'belongs inside "function"', '{"b"'),
        ('{"name": "a", "parameters": {"city": {"type": "string"}}}', "notice", 'no "properties"', '{"ty'),
    ]:
        page.locator("#tools").fill(text)
        expect(page.locator(f"#tool-problems .{kind}")).to_contain_text(cause)
        page.locator("#tool-problems button").click()
        assert selected(page.locator("#tools")) == place
