"""Tests the page in headless Chromium. Set TABBY_TEST_SCREENSHOTS to a folder to save screenshots there."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tabby_core.api import Done, EngineError
from tests.support.process import serve_process

pytestmark = pytest.mark.clients

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
OUTPUT = "<think>\nThe user wants the weather, and I have a tool for it.\n</think>\n\nLet me check.\n" + CALL % "Lisbon"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script><b>&amp;</b>"


@pytest.fixture(scope="module")
def playwright_api():
    from playwright import sync_api

    sync_api.expect.set_options(timeout=20_000)
    return sync_api


@pytest.fixture(scope="module")
def expect(playwright_api):
    return playwright_api.expect


@pytest.fixture(scope="module")
def browser(playwright_api):
    executable = shutil.which("chromium")
    assert executable, "Chromium is not installed: apt-get install chromium"
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def locked_page(browser, url):
    """A page that fails its test on a script error, a breach of its security policy, or a request to another server."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url + "/playground")
        yield page
        assert not faults


@pytest.fixture
def page(locked_page, expect):
    enter_key(locked_page, "user-key")
    expect(locked_page.locator("#model")).to_have_value("thinker")
    return locked_page


def enter_key(page, key):
    page.locator("#key").fill(key)
    page.locator("#key").press("Enter")


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def picture(page, name):
    if folder := os.environ.get("TABBY_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True, caret="initial")


def test_it_asks_for_the_key_until_it_is_right_and_keeps_it_over_a_reload(locked_page, expect):
    page = locked_page
    enter_key(page, "wrong")
    expect(page.locator("#key-error")).to_have_text("The server does not know that key.")
    picture(page, "key")
    enter_key(page, " clé-秘 ")
    expect(page.locator("#findings")).to_contain_text("hermes")
    page.get_by_label("System prompt").fill("Be brief.")
    page.reload()
    expect(page.locator("#findings")).to_contain_text("<think> … </think>")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.locator("#key-dialog")).to_be_hidden()
    picture(page, "empty")


@pytest.mark.parametrize(("width", "scheme"), [(1440, "light"), (900, "dark"), (375, "light")])
def test_a_call_is_answered_and_the_chat_goes_on(page, backend, expect, width, scheme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    page.reload()
    backend.play(OUTPUT, "It is 21 °C and sunny in Lisbon.")
    send(page, "What is the weather in Lisbon?")
    page.get_by_label("Result").fill('{"celsius": 21}')
    expect(page.locator(".tool-call pre")).to_have_text('{"city": "Lisbon"}')
    assert page.locator("#raw").text_content() == OUTPUT
    expect(page.locator("#raw .reasoning")).to_contain_text("I have a tool")
    expect(page.locator("#raw .content")).to_contain_text("Let me check.")
    colours = page.locator("#raw span").evaluate_all("spans => spans.map(span => getComputedStyle(span).color)")
    assert len(set(colours)) == 4
    picture(page, f"call-{width}")

    page.get_by_role("button", name="Send result").click()
    expect(page.locator(".reply footer").last).to_contain_text("Finished")
    expect(page.locator(".reply").last).to_contain_text("sunny in Lisbon")
    prompt = page.locator("#prompt").text_content()
    assert OUTPUT + '<|im_end|>\n<|im_start|>tool\n{"celsius": 21}' in prompt
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#prompt").evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") <= 1
    picture(page, f"result-{width}")

    page.get_by_role("button", name="Inspect").click()
    assert page.locator("#raw").text_content() == OUTPUT
    assert page.locator("#prompt").text_content() == prompt[: prompt.index("<think>")]


def test_parallel_calls_each_get_their_result(page, backend, expect):
    backend.play(CALL % "Oslo" + "\n" + CALL % "Rome", "Rome is warmer.")
    send(page, "Compare")
    page.get_by_label("Result").nth(1).fill("warm")
    page.get_by_label("Result").nth(0).fill("cold")
    page.get_by_role("button", name="Send results").click()
    expect(page.locator("#prompt")).to_contain_text("tool\ncold<|im_end|>\n<|im_start|>tool\nwarm")


def test_text_from_the_model_and_the_user_stays_text(page, backend, expect):
    backend.play(f"<think>{MARKUP}</think>{MARKUP}" + CALL % "<img src=x>")
    send(page, MARKUP)
    expect(page.locator(".reply footer")).to_contain_text("Called tools")
    expect(page.locator("#messages .text")).to_have_text([MARKUP] * 3)
    expect(page.locator("#prompt")).to_contain_text(MARKUP)
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    assert page.title() == "tabby-core playground"


def test_edited_tools_and_options_reach_the_prompt_as_typed(page, backend, expect):
    page.locator("#model").select_option("plain")
    page.locator("#tools").fill('{"name": "pick", "parameters": {"properties": {"2": {"const": 1.0}, "1": {}}}}')
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("3")
    backend.play("An answer that is too long")
    send(page, "Hi")
    expect(page.locator(".reply footer")).to_contain_text("Cut off")
    prompt = page.locator("#prompt").text_content()
    assert prompt == backend.jobs[-1].prompt
    assert '{"2": {"const": 1.0}, "1": {}}' in prompt
    assert "Be brief." in prompt


def test_tools_that_are_not_json_keep_the_message_from_being_sent(page, expect):
    page.locator("#tools").fill('[{"name": }]')
    send(page, "Hi")
    expect(page.locator("#tools-error")).to_contain_text("not valid JSON")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    expect(page.locator(".reply")).to_have_count(0)


def test_an_answer_shows_as_it_streams_and_stop_ends_its_generation(page, backend, expect):
    backend.play(["Once upon a time", 600])
    send(page, "A story")
    expect(page.locator(".reply .text")).to_have_text("Once upon a time")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer")).to_contain_text("Stopped")
    deadline = time.monotonic() + 20
    while backend.running:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_failures_say_what_happened_and_can_be_retried(page, backend, expect):
    backend.play(["Well", EngineError("out of memory")], [CALL[:62], Done("length")], "Fine.")
    send(page, "Hi")
    expect(page.locator(".reply .error")).to_have_text("out of memory")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".tool-call .notice")).to_contain_text("cut off")
    expect(page.get_by_label("Result")).to_have_count(0)
    send(page, "word " * 9000)
    expect(page.locator(".reply .error")).to_contain_text("maximum context length is 8192")
    page.get_by_role("button", name="New chat").click()
    send(page, "Again")
    expect(page.locator(".reply .text")).to_have_text("Fine.")
    expect(page.locator("#prompt")).not_to_contain_text("word")


def test_pasted_output_is_parsed_again_for_another_model(page, expect):
    output = "Checking.<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
    page.get_by_label("Parse output").first.check()
    page.locator("#pasted").fill(output)
    expect(page.locator("#parsed .text")).to_have_text(output)
    page.locator("#model").select_option("plain")
    expect(page.locator("#parsed .tool-call pre")).to_have_text('{"city": "Oslo"}')
    assert page.locator("#raw").text_content() == output
    picture(page, "parse")


def test_real_weights_make_a_forced_call_on_a_server_without_keys(browser, expect, smollm2):
    config = {"model": {"model_name": smollm2, "alias": "SmolLM2", "threads": 1}}
    with serve_process(config) as server, browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.goto(server.url + "/playground")
        expect(page.locator("#findings")).to_contain_text("transformers")
        page.get_by_label("Tool choice").select_option("required")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("48")
        send(page, "What is the weather in Lisbon?")
        page.get_by_label("Result").first.wait_for(timeout=120_000)
        assert "city" in json.loads(page.locator(".tool-call pre").first.text_content())
        expect(page.locator("#raw .call").first).to_contain_text("get_weather")
        picture(page, "real")
