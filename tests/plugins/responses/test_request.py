import pytest

from tests.support.sdks import thought

HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "input_image", "image_url": "data:,"}
READ = {"type": "function", "name": "read"}


def test_instructions_and_every_kind_of_message_reach_the_prompt(stage, respond):
    parts = [{"type": "input_text", "text": "One."}, {"type": "input_text", "text": "Two."}]
    history = [
        {"type": "message", "role": "developer", "content": parts},
        HI,
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "user", "content": "Please"},
    ]
    respond(instructions="Be brief.", input=history)
    turns = [
        ("system", "Be brief."),
        ("system", "One.\nTwo."),
        ("user", "Hi"),
        ("assistant", "No."),
        ("user", "Please"),
    ]
    assert stage.prompt.startswith("".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns))


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_reasoning_returns_in_either_field(stage, respond, kept):
    reasoning, message = respond(thought("Hm é.") + "Yes.", include=["reasoning.encrypted_content"])["output"]
    respond(input=[HI, {"type": "reasoning", "summary": [], kept: reasoning[kept]}, message, HI])
    assert thought("Hm é.") + "Yes." in stage.prompt


@pytest.mark.parametrize("sealed", ["gAAAAAB", "tabby-core:?x"])
def test_of_unreadable_reasoning_the_summary_is_kept(stage, respond, sealed):
    reasoning = {
        "type": "reasoning",
        "encrypted_content": sealed,
        "summary": [{"type": "summary_text", "text": "Gist"}],
    }
    respond(input=[HI, reasoning, {"role": "assistant", "content": "Yes."}, HI])
    assert thought("Gist") + "Yes." in stage.prompt


def test_no_effort_switches_thinking_off(stage, respond):
    respond(reasoning={"effort": "none"})
    assert stage.prompt.endswith("</think>\n\n")
    respond(reasoning={"effort": "high", "summary": "auto"})
    assert stage.prompt.endswith("assistant\n")


def test_harmless_fields_are_ignored(respond):
    unknown = {"service_tier": "auto", "prompt_cache_key": "a", "client_metadata": {}, "text": {"verbosity": "low"}}
    off = {"previous_response_id": None, "background": False, "tools": None, "reasoning": None}
    response = respond(**unknown, **off, metadata={"run": "7"})
    assert (response["status"], response["store"], response["metadata"]) == ("completed", True, {"run": "7"})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"input": []}, "input"),
        ({"input": [HI, {"id": "msg_1"}]}, "input[1]"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "function_call", "name": "read"}]}, "input[0].arguments"),
        ({"tools": [{"type": "function", "function": {"name": "read"}}]}, "tools[0].name"),
        ({"tools": [READ, READ]}, "tools"),
        ({"tools": [READ], "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "write"}}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "strange"}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_what_cannot_be_served_is_a_400_that_names_the_field(stage, body, param):
    response = stage.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_an_overflow_has_the_code_that_agents_know(stage):
    response = stage.http.post("/v1/responses", json={"model": "small", "input": "word " * 99})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
