"""An engine that takes no masks."""

import pytest

from tabby_core.api import Done, Tool
from tabby_core.syntax.literals import answer_opener
from tabby_core.syntax.writer import WrittenCall, write_calls, write_opening
from tests.core.generation.support import EnforcingBackend
from tests.support.client import calls_in, events_of, function_tool, named, served
from tests.support.inspection import installed_plugins
from tests.support.models import ALWAYS_THINKING, PLAIN, model_folder

FORMATS = installed_plugins().formats
TOOLS = [function_tool("get_tide", {"port": {"type": "string"}}, ["port"]), function_tool("get_time", {})]
TIDE = ("get_tide", {"port": "Cork"})
SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}


@pytest.fixture(scope="module")
def backend():
    return EnforcingBackend()


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    plain, thinking = model_folder(parent, "plain", PLAIN), model_folder(parent, "thinking", ALWAYS_THINKING)
    models = [
        {"model_name": plain},
        {"model_name": thinking},
        {"model_name": plain, "alias": "unable", "max_seq_len": 1},
        {"model_name": plain, "alias": "able", "max_seq_len": 3},
    ]
    models += [{"model_name": plain, "alias": name, "tool_format": name} for name in FORMATS]
    with served({"model": {"backend": "scripted"}, "models": models}, backend) as client:
        yield client


@pytest.mark.parametrize("choice", ["required", named("get_tide")], ids=["required", "named"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_forced_by_writing_its_opening(client, backend, name, choice):
    whole = write_calls(FORMATS[name], [WrittenCall(*TIDE)])

    def the_rest(job):
        opening = job.prompt.rpartition("<|im_start|>assistant\n")[2]
        assert opening
        assert whole.startswith(opening)
        assert ("get_tide" in opening) == (choice != "required")
        return whole.removeprefix(opening)

    backend.script = the_rest
    answer = client.chat(model=name, tools=TOOLS, tool_choice=choice)
    assert (calls_in(answer), answer["message"]["content"]) == ([TIDE], None)


@pytest.mark.parametrize("name", [name for name, format_ in FORMATS.items() if not format_.at_start])
def test_a_forced_call_follows_an_answer_that_the_client_began(client, backend, name):
    whole = write_calls(FORMATS[name], [WrittenCall(*TIDE)])
    backend.play(whole.removeprefix(write_opening(FORMATS[name], Tool("get_tide"), past_calls=0)))
    answer = client.chat(model=name, tools=TOOLS, tool_choice=named("get_tide"), response_prefix="One moment.")
    assert (calls_in(answer), answer["message"]["content"]) == ([TIDE], None)
    assert "One moment." in backend.jobs[-1].prompt


@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_is_opened_for_the_engines_schema(client, backend, name):
    backend.play('{"high": true}')
    answer = client.chat(model=name, json_schema=SCHEMA, thinking=False)
    assert (answer["message"]["content"], backend.jobs[-1].constraint.value) == ('{"high": true}', SCHEMA)
    assert backend.jobs[-1].prompt.endswith(answer_opener(FORMATS[name]))


def test_open_reasoning_is_closed_first_and_only_the_last_try_has_the_schema(client, backend):
    backend.play("{}}", "{}}", '{"port": "Cork"}')  # an engine stops as soon as its constraint is met
    assert calls_in(client.chat(model="thinking", tools=TOOLS, tool_choice=named("get_tide"))) == [TIDE]
    assert backend.jobs[-1].prompt.endswith('<think>\n</think><tool_call>\n{"name": "get_tide", "arguments":')
    constraints = [job.constraint and job.constraint.value for job in list(backend.jobs)[-3:]]
    assert constraints == [None, None, TOOLS[0]["function"]["parameters"]]


def test_a_named_function_ends_the_generation(client, backend):
    backend.play(' {"port": "Cork"}}\n</tool_call>' + " and on" * 10_000)
    answer = client.chat(tools=TOOLS, tool_choice=named("get_tide"))
    assert (calls_in(answer), answer["message"]["content"], answer["finish_reason"]) == ([TIDE], None, "tool_calls")
    assert answer["usage"]["completion_tokens"] < 50


@pytest.mark.parametrize(
    "output", ["I would rather not.", 'invented", "arguments": {}}', 'get_tide", "arguments": {"port": oops']
)
def test_a_forced_call_that_did_not_happen_is_an_error(client, backend, output):
    backend.play(*[output] * 6)
    assert "call" in client.refusal(502, tools=TOOLS, tool_choice="required")["message"]
    assert "call" in events_of(client.ask(tools=TOOLS, tool_choice="required", stream=True))[-1]["error"]["message"]


def test_a_forced_call_that_is_cut_off_says_length(client, backend):
    backend.play([' {"port": "Co', Done("length")])
    assert client.chat(tools=TOOLS, tool_choice=named("get_tide"))["finish_reason"] == "length"


def test_only_allowed_tools_are_parsed(client, backend):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("get_time")]}}
    backend.play(write_calls(FORMATS["hermes"], [WrittenCall(*TIDE)]))
    assert calls_in(client.chat(tools=TOOLS, tool_choice=choice)) == []
    assert "get_tide" in backend.jobs[-1].prompt  # so that the prompt stays in the cache


def test_a_constraint_goes_straight_to_the_engine_when_nothing_can_precede_the_answer(client, backend):
    backend.play('{"high": true}')
    assert client.chat(json_schema=SCHEMA)["message"]["content"] == '{"high": true}'
    assert backend.jobs[-1].constraint.value == SCHEMA


def test_an_answer_that_fits_after_free_reasoning_needs_no_second_job(client, backend):
    backend.play('Hm.</think>\n\n{"high": true}', "unused")
    message = client.chat(model="thinking", json_schema=SCHEMA)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", '{"high": true}')
    assert backend.jobs[-1].constraint is None


def test_an_answer_that_misses_its_schema_is_generated_again_under_it(client, backend):
    backend.play("Let me think it over.</think>It is high.", '{"high": true}')
    message = client.chat(model="thinking", json_schema=SCHEMA)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Let me think it over.", '{"high": true}')
    assert backend.jobs[-1].prompt.endswith(f"<think>\n{message['reasoning_content']}</think>")
    assert backend.jobs[-1].constraint.value == SCHEMA


@pytest.mark.parametrize(("model", "odd"), [("plain", "\0"), ("thinking", "</think>")])
def test_no_part_of_a_rejected_answer_reaches_the_client(client, backend, model, odd):
    backend.play(f'{{"high"{odd}: true}}', '{"high": false}')
    message = client.chat(model=model, tools=TOOLS, json_schema=SCHEMA, reasoning_budget_tokens=0)["message"]
    assert (message["content"], message.get("reasoning_content") or "") == ('{"high": false}', "")


def test_with_tools_a_call_passes_a_constraint(client, backend):
    backend.play(write_calls(FORMATS["hermes"], [WrittenCall(*TIDE)]))
    assert calls_in(client.chat(tools=TOOLS, json_schema=SCHEMA)) == [TIDE]


def test_a_miss_that_the_engine_cannot_mend_is_an_error(client, backend):
    backend.play("It is high.")
    assert "did not enforce" in client.refusal(502, model="unable", json_schema=SCHEMA)["message"]
    response = client.post("/v1/completions", json={"model": "unable", "prompt": "a", "regex_pattern": "b"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "regex_pattern")


def test_the_budget_closes_reasoning_and_a_second_job_answers(client, backend):
    backend.play("word" * 1000, "High.")
    answer = client.chat(model="thinking", reasoning_budget_tokens=3, reasoning_budget_message=" Enough.")
    assert (answer["message"]["reasoning_content"], answer["message"]["content"]) == ("wordwordword Enough.", "High.")
    assert backend.jobs[-1].prompt.endswith("<think>\nwordwordword Enough.</think>")
    assert answer["usage"]["completion_tokens"] == 6


def test_in_a_masked_try_among_several_tools_the_name_is_chosen_first_and_then_its_schema_binds(client, backend):
    backend.play('a", "arguments": {}}', 'b", "arguments": {}}', 'get_tide", "arguments":', '{"port": "Cork"}')
    assert calls_in(client.chat(model="able", tools=TOOLS, tool_choice="required")) == [TIDE]
    choosing, filling = list(backend.jobs)[-2:]
    assert choosing.constraint.value == r'root ::= "get_tide\", \"arguments\":" | "get_time\", \"arguments\":"'
    assert filling.prompt == choosing.prompt + 'get_tide", "arguments":'
    assert filling.constraint.value == TOOLS[0]["function"]["parameters"]


def test_prose_that_is_cut_off_does_not_pass_for_a_constrained_answer(client, backend):
    backend.play(["It is", Done("length")], ['{"high', Done("length")])
    assert client.refusal(502, model="unable", tools=TOOLS, json_schema=SCHEMA)["code"] == "engine_error"
    assert client.chat(model="unable", json_schema=SCHEMA)["message"]["content"] == '{"high'


def test_with_no_budget_at_all_reasoning_is_closed_in_the_prompt(client, backend):
    backend.play("High.")
    assert client.chat(model="thinking", reasoning_budget_tokens=0)["message"] == {
        "role": "assistant",
        "content": "High.",
    }
    assert backend.jobs[-1].prompt.endswith("<think>\n</think>")


def test_an_answer_or_a_call_that_the_client_began_is_not_begun_again(client, backend):
    backend.play(" true}", " oops", ' {"port": "Cork"}}')
    assert client.chat(json_schema=SCHEMA, response_prefix='{"high":')["message"]["content"] == " true}"
    assert backend.jobs[-1].constraint is None
    client.refusal(502, json_schema=SCHEMA, response_prefix='{"high":')
    prefix = '<tool_call>{"name": "get_tide", "arguments":'
    assert calls_in(client.chat(tools=TOOLS, tool_choice="required", response_prefix=prefix)) == [TIDE]


def test_a_pattern_does_not_count_the_framing_after_reasoning(client, backend):
    backend.play("Hm.</think>\n\nyes")
    assert client.chat(model="thinking", regex_pattern="yes|no")["message"]["content"] == "yes"


@pytest.mark.parametrize("thought", ["<think>Hm.\n</think>\n", "<think>\n\nHm.</think>"])
def test_reasoning_that_the_server_writes_into_a_past_turn_is_spelled_as_it_was(backend, tmp_path, thought):
    output = thought + write_calls(FORMATS["hermes"], [WrittenCall(*TIDE)])
    model = {"model_name": model_folder(tmp_path, template=PLAIN), "backend": "scripted", "reasoning": True}
    with served({"model": model}, backend) as client:
        backend.play(output, "Done.")
        reply = client.chat(tools=TOOLS)["message"]
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "High."}
        client.chat(tools=TOOLS, messages=[{"role": "user", "content": "Hello."}, reply, result])
    assert backend.jobs[-1].prompt.startswith(backend.jobs[-2].prompt + output)


@pytest.mark.parametrize("answers", [['{"high": true}'], ["No.", '{"high": true}']], ids=["one job", "two jobs"])
def test_the_usage_of_a_checked_answer_counts_the_drafts_of_its_jobs(client, backend, monkeypatch, answers):
    engine = client.server.services.registry.find("plain").engine
    submit = engine.submit

    async def drafting(job, output):
        output.drafted_tokens, output.accepted_tokens = 5, 3
        await submit(job, output)

    monkeypatch.setattr(engine, "submit", drafting)
    backend.play(*answers)
    usage = client.ask(model="plain", json_schema=SCHEMA, tools=TOOLS).json()["usage"]
    details = usage["completion_tokens_details"]
    counts = details.get("accepted_prediction_tokens"), details.get("rejected_prediction_tokens")
    assert counts == (3 * len(answers), 2 * len(answers))
