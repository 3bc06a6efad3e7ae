import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.api import Done
from tabby_core.syntax.stops import StopScanner, StopStrings
from tests.support.client import calls_in, events_of, function_tool

TOOLS = [function_tool("write", {"text": {"type": "string"}})]
CALL = '<tool_call>\n{"name": "write", "arguments": {"text": "one two three four \\ud83c\\udf0a"}}\n</tool_call>'


def test_a_stream_of_reasoning_text_and_calls(client, backend):
    backend.play(f"<think>\nTwo calls.\n</think>\n\nOn it.\n{CALL}\n{CALL}")
    *chunks, usage, done = events_of(client.ask(tools=TOOLS, stream=True, stream_options={"include_usage": True}))
    assert done == "[DONE]"
    assert len({(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in [*chunks, usage]}) == 1
    assert usage["object"] == "chat.completion.chunk"
    assert usage["choices"] == []
    assert usage["usage"]["total_tokens"] == usage["usage"]["prompt_tokens"] + usage["usage"]["completion_tokens"]

    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    deltas = [choice["delta"] for choice in choices]
    assert (deltas[0], deltas[-1]) == ({"role": "assistant"}, {})
    assert all(len(delta) == 1 and all(delta.values()) and "role" not in delta for delta in deltas[1:-1])
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Two calls."
    assert "".join(delta.get("content", "") for delta in deltas) == "On it."

    fragments = [fragment for delta in deltas for fragment in delta.get("tool_calls", ())]
    assert [fragment["index"] for fragment in fragments] == sorted(fragment["index"] for fragment in fragments)
    for index in (0, 1):
        first, *later = (fragment for fragment in fragments if fragment["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "write")
        assert len(later) > 5
        assert all(
            fragment.keys() == {"index", "function"} and fragment["function"].keys() == {"arguments"}
            for fragment in later
        )
        pieces = [fragment["function"]["arguments"] for fragment in later]
        assert json.loads("".join(pieces)) == {"text": "one two three four 🌊"}
        assert any("\\ud83c\\udf0a" in piece for piece in pieces)
    assert len({fragment["id"] for fragment in fragments if "id" in fragment}) == 2


def test_a_message_with_only_calls_has_null_content(client, backend):
    backend.play(f"\n\n{CALL}\n")
    assert client.chat(tools=TOOLS)["message"]["content"] is None


def test_a_cut_off_call_is_dropped_and_a_broken_one_passed_on_unclosed(client, backend):
    backend.play([CALL + CALL[:60], Done("length")], '<tool_call>\n{"name": "write", "arguments": {"text": [] oops')
    cut = client.chat(tools=TOOLS)
    assert (len(calls_in(cut)), cut["finish_reason"], cut["message"]["content"]) == (1, "length", None)
    broken = client.chat(tools=TOOLS)["message"]
    assert (broken["tool_calls"][0]["function"]["arguments"], broken["content"]) == ('{"text": []', "oops")


def test_tool_choice_none_keeps_tools_out_of_the_prompt_and_the_reply(client, backend):
    backend.play(CALL)
    assert client.chat(tools=TOOLS, tool_choice="none")["message"] == {"role": "assistant", "content": CALL}
    without_tools = backend.jobs[-1].prompt
    client.chat()
    assert backend.jobs[-1].prompt == without_tools


def test_stop_strings_bind_the_answer_alone(client, backend):
    backend.play(f"<think>one two</think>{CALL}\nSo: one two three")
    answer = client.chat(tools=TOOLS, stop=["two", "never"])
    assert (answer["message"]["reasoning_content"], answer["message"]["content"]) == ("one two", "So: one ")
    assert len(calls_in(answer)) == 1


@given(
    st.text("ab", max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 5),
)
def test_a_stop_string_cuts_at_the_same_place_however_the_text_is_chunked(text, stops, size):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    scanner, kept = StopScanner(StopStrings(stops)), ""
    for start in range(0, len(text), size):
        kept += "" if scanner.found else scanner.feed(text[start : start + size])
    assert kept + scanner.flush() == (text[: min(ends)[1]] if ends else text)


def test_stop_tokens_end_the_reply_and_other_special_tokens_are_hidden(client, backend):
    backend.play("One<|endoftext|> two<|im_end|>three")
    answer = client.chat()
    assert (answer["message"]["content"], answer["finish_reason"]) == ("One two", "stop")


def test_several_choices_have_their_own_text_and_count_the_prompt_once(client, backend):
    single = client.chat()["usage"]["prompt_tokens"]
    backend.play("aaaabbbb", "cccc", "aaaabbbb", "cccc")
    body = client.ask(n=2).json()
    assert [(choice["index"], choice["message"]["content"]) for choice in body["choices"]] == [
        (0, "aaaabbbb"),
        (1, "cccc"),
    ]
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (single, 3)
    choices = [choice for chunk in events_of(client.ask(n=2, stream=True))[:-1] for choice in chunk["choices"]]
    for index, text in enumerate(["aaaabbbb", "cccc"]):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["delta"].get("content", "") for choice in own) == text
        assert (own[0]["delta"], own[-1]["finish_reason"]) == ({"role": "assistant"}, "stop")


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 32_000}, {"max_completion_tokens": 32_000, "max_tokens": 1}])
def test_max_tokens_is_at_most_the_rest_of_the_context(client, backend, fields):
    prompt_tokens = client.chat(**fields)["usage"]["prompt_tokens"]
    assert backend.jobs[-1].max_tokens == 2048 - prompt_tokens


def test_a_slow_prefill_sends_comments(client, backend):
    backend.play([0.3, "Late."])
    text = client.ask(stream=True).text
    assert 0 < text.index("\n: keep-alive\n\n") < text.index("Late")


def test_a_failure_in_mid_stream_is_one_last_event(client, backend):
    backend.play(["Some", RuntimeError("the card fell out")])
    *chunks, last = events_of(client.ask(stream=True))
    assert chunks[-1]["choices"][0]["delta"] == {"content": "Some"}
    assert last == {
        "error": {"message": "the card fell out", "type": "server_error", "param": None, "code": "engine_error"}
    }


def test_a_prefix_is_continued_and_not_repeated(client, backend):
    backend.play(" is high.", " is high.", " on</think>High.")
    assert client.chat(response_prefix="The tide")["message"]["content"] == " is high."
    messages = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "The tide"}]
    assert client.chat(messages=messages, continue_final_message=True)["message"]["content"] == " is high."
    message = client.chat(response_prefix="<think>Go")["message"]
    assert (message["reasoning_content"], message["content"]) == (" on", "High.")


def test_text_completions(client, backend):
    backend.play(" world<think>", "a", "b", "cdefghij")
    body = client.post("/v1/completions", json={"prompt": "<|im_start|>Hello", "echo": True}).json()
    assert (body["object"], body["choices"][0]["text"]) == ("text_completion", "<|im_start|>Hello world<think>")
    assert backend.jobs[-1].prompt[0] == 1  # a raw prompt's markers are tokens
    body = client.post("/v1/completions", json={"prompt": [[5, 6], [7]]}).json()
    assert [choice["text"] for choice in body["choices"]] == ["a", "b"]
    assert body["usage"]["prompt_tokens"] == 3
    *chunks, _ = events_of(client.post("/v1/completions", json={"prompt": [5, 6], "stream": True, "stop": "fg"}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "cde"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_the_model_list_states_the_context_length_and_any_name_reaches_a_lone_model(client):
    (card,) = client.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"], card["context_length"]) == ("model", 2048, 2048)
    assert client.ask(model="gpt-4o", unknown_field=1).json()["model"] == "model"
