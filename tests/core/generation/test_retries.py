"""An invalid strict or forced call: the second try, the mask as the last resort, and what is reported."""

import json

import pytest

from tabby_core.api import hookimpl
from tabby_core.syntax.schema.unfinished_json import read_unfinished
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing import ScriptedBackend
from tests.formats.bundled import FORMATS
from tests.support.capable_backend import CapableBackend
from tests.support.client import calls_in, events_of, function_tool, named, served
from tests.support.models import PLAIN, model_folder
from tests.support.puppet import PuppetBackend

PATH = "/home/me/projects/website/build/tmp"
STATES = {"enum": ["open", "rejected"]}
SET = function_tool("set", {"state": STATES}, ["state"], strict=True)
NOTE = function_tool("note", {"text": {"type": "string"}}, ["text"])


class Listener:
    def __init__(self):
        self.finished = []

    @hookimpl
    def tabby_routes(self, services):
        services.subscribe(self.finished.append)
        return []


class Stage:
    """One server with an engine that takes masks, and one that takes grammars and plays scripts."""

    def __init__(self, folder):
        self.puppet, self.scripted, self.listener, self.log = (
            PuppetBackend(),
            CapableBackend(grammar_syntax="gbnf"),
            Listener(),
            folder / "data",
        )
        plain = {"model_name": model_folder(folder, "plain", PLAIN), "backend": "scripted"}
        self.models = [plain, *(plain | {"alias": name, "tool_format": name} for name in FORMATS)]
        forced_limit = {"max_tokens": {"override": 30, "force": True}}
        self.models += [plain | {"alias": "capped", "sampler_overrides": forced_limit}]
        self.models += [{"model_name": model_folder(folder, "masks", PLAIN, tokenizer=True), "backend": "puppet"}]
        self.models += [
            {
                "model_name": model_folder(folder, "short", PLAIN, tokenizer=True),
                "backend": "scripted",
                "max_seq_len": 200,
            }
        ]

    def play(self, *texts):
        self.puppet.wish, *self.puppet.later_wishes = texts
        self.scripted.jobs.clear()
        self.scripted.play(*texts)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("models"))
    with served({"models": stage.models}, stage.puppet, stage.scripted, stage.listener) as stage.client:
        yield stage


def calling(*calls, format_="hermes"):
    return write_calls(FORMATS[format_], [WrittenCall(*call) for call in calls])


def setting(state):
    return "set", {"state": state}


each_engine = pytest.mark.parametrize("model", ["plain", "masks"])


@each_engine
@pytest.mark.parametrize("choice", ["auto", "required", named("set")], ids=["strict", "required", "named"])
def test_the_model_corrects_its_call_and_the_reply_says_so(stage, model, choice):
    stage.play(calling(setting("open")))
    once = stage.client.chat(model=model, tools=[SET], tool_choice=choice)
    assert "call_retries" not in once
    stage.play(calling(setting("reopened")), calling(setting("open")))
    answer = stage.client.chat(model=model, tools=[SET], tool_choice=choice)
    assert calls_in(answer) == [setting("open")]
    problem = 'state: Expected one of ["open", "rejected"], but got the string "reopened".'
    rejected = {"name": "set", "arguments": '{"state": "reopened"}', "problems": [problem]}
    assert answer["call_retries"] == {"tries": 2, "rejected": [rejected], "masked": []}
    for count in ("prompt_tokens", "completion_tokens"):
        assert answer["usage"][count] >= 2 * once["usage"][count]
    assert (stage.listener.finished[-1].tries, stage.listener.finished[-1].masked_calls) == (2, 0)


@pytest.mark.parametrize("name", FORMATS)
def test_the_second_prompt_has_the_call_and_its_fault_and_no_try_is_masked(stage, name):
    stage.play(*(calling(setting(state), format_=name) for state in ("reopened", "open")))
    assert calls_in(stage.client.chat(model=name, tools=[SET])) == [setting("open")]
    first, second = stage.scripted.jobs
    assert second.prompt.startswith(first.prompt)
    assert second.prompt.count("reopened") == 2
    assert first.grammar == second.grammar
    assert "rejected" not in first.grammar


@each_engine
def test_under_auto_the_model_may_answer_in_words(stage, model):
    stage.play("One moment.\n" + calling(setting("reopened")) + "\nDone!", "That state does not exist.")
    answer = stage.client.chat(model=model, tools=[SET])
    assert answer["message"] == {"role": "assistant", "content": "One moment.\n\nThat state does not exist."}
    assert (answer["finish_reason"], answer["call_retries"]["tries"]) == ("stop", 2)


@each_engine
def test_the_other_calls_keep_their_places_and_come_once(stage, model):
    before, after = ("note", {"text": "before"}), ("note", {"text": "after"})
    stage.play(calling(before, setting("reopened"), after), "Sorry.\n" + calling(before, setting("open"), after))
    answer = stage.client.chat(model=model, tools=[SET, NOTE])
    assert (calls_in(answer), answer["message"]["content"]) == ([before, setting("open"), after], None)
    assert len({call["id"] for call in answer["message"]["tool_calls"]}) == 3


def test_an_ordinary_call_streams_beside_a_strict_tool_and_an_invalid_one_never_shows(stage):
    stage.play(
        [
            *calling(("note", {"text": "a b c"})).partition(" b")[:1],
            0.05,
            ' b c"}}\n</tool_call>',
            calling(setting("reopened")),
        ],
        calling(setting("open")),
    )
    *chunks, _ = events_of(stage.client.ask(tools=[SET, NOTE], stream=True))
    choices = [chunk["choices"][0] for chunk in chunks]
    pieces = [call["function"]["arguments"] for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert "".join(pieces) == '{"text": "a b c"}{"state": "open"}'
    assert '{"text": "a b c"}' not in pieces
    assert choices[-1]["call_retries"]["tries"] == 2


def test_the_mask_is_the_last_resort_and_its_value_is_reported(stage):
    stage.play(calling(setting("reopened")))
    answer = stage.client.chat(model="masks", tools=[SET])
    assert calls_in(answer) == [setting("rejected")]
    masked = {"call_id": answer["message"]["tool_calls"][0]["id"], "argument": "state", "value": "rejected"}
    assert (answer["call_retries"]["tries"], answer["call_retries"]["masked"]) == (3, [masked])
    assert (stage.listener.finished[-1].tries, stage.listener.finished[-1].masked_calls) == (3, 1)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "maxLength": 18}, PATH),
        ({"type": "string", "minLength": 8}, "abc"),
        ({"type": "integer", "minimum": 10, "maximum": 60}, 5),
        ({"type": "integer", "maximum": 1000}, 5000),
        ({"type": "integer", "minimum": 0}, -18),
        ({"type": "array", "maxItems": 1}, ["a", "b"]),
    ],
    ids=str,
)
@each_engine
def test_a_value_of_the_wrong_size_that_the_model_insists_on_is_an_error(stage, model, schema, value):
    stage.play(*[calling(("f", {"it": value}))] * 3)
    error = stage.client.refusal(502, model=model, tools=[function_tool("f", {"it": schema})], tool_choice="required")
    assert error["code"] == "invalid_tool_call"
    assert f"'it', which is {json.dumps(value)}" in error["message"]
    assert stage.listener.finished[-1].tries == 2


@pytest.mark.parametrize(
    ("schema", "own", "masked"),
    [
        ({"type": "integer"}, [12.5, 12.5], 12),
        ({"type": "string", "pattern": "^[a-z-]+$"}, ["feature/Login"] * 2, "feature"),
        ({"type": "string", "format": "uuid"}, ["42", "42"], "42000000-0000-0000-0000-000000000000"),
        ({"enum": ["open", "closed"]}, ["open soon"] * 2, "open"),
        ({"type": "string", "maxLength": 6}, [None, "/tmp/first"], "/var/s"),
    ],
    ids=str,
)
def test_a_value_that_the_mask_has_cut_or_padded_is_an_error(stage, schema, own, masked):
    stage.play(*(calling(("f", {"it": value})) for value in (*own, masked)))
    error = stage.client.refusal(502, tools=[function_tool("f", {"it": schema}, strict=True)])
    assert f"'it', which is {json.dumps(own[-1])}" in error["message"]
    assert "cut that value short or pad it" in error["message"]


def test_a_file_that_the_mask_has_ended_at_a_bare_quote_is_an_error(stage):
    broken = '<tool_call>\n{"name": "note", "arguments": {"text": "x = " + "y"}}\n</tool_call>'
    stage.play(broken, broken, calling(("note", {"text": "x = "})))
    assert "'text'" in stage.client.refusal(502, tools=[NOTE], tool_choice="required")["message"]
    assert '"arguments": {}' in stage.scripted.jobs[1].prompt


@each_engine
def test_a_forced_call_to_another_tool_is_corrected_by_the_model_and_never_swapped(stage, model):
    wrong, right = ("log", {"text": "a"}), ("note", {"text": "b"})
    stage.play(calling(wrong), calling(right))
    assert calls_in(stage.client.chat(model=model, tools=[NOTE], tool_choice="required")) == [right]
    stage.play(*[calling(wrong)] * 3)
    assert (
        "log is not available"
        in stage.client.refusal(502, model=model, tools=[NOTE], tool_choice="required")["message"]
    )


@pytest.mark.parametrize("loop", ['"state": "' + "so " * 5000, '"state": "open", ' * 5000], ids=["value", "key"])
def test_a_try_that_has_fallen_into_a_loop_is_stopped(stage, loop):
    stage.play('<tool_call>\n{"name": "set", "arguments": {' + loop, calling(setting("open")))
    answer = stage.client.chat(tools=[SET])
    assert calls_in(answer) == [setting("open")]
    assert answer["usage"]["completion_tokens"] < 200


def test_a_long_valid_call_is_not_stopped(stage):
    rows = {"type": "array", "minItems": 300, "items": {"type": "object", "required": ["a", "b"]}}
    call = "f", {"text": "x" * 2000 + "!", "rows": [{"a": 1, "b": "c"}] * 300}
    stage.play(calling(call))
    tool = function_tool("f", {"text": {"type": "string", "pattern": "!$"}, "rows": rows}, ["rows"], strict=True)
    assert calls_in(stage.client.chat(tools=[tool])) == [call]


def test_max_tokens_counts_what_the_client_gets_and_no_rejected_call(stage):
    wrong, right, text = calling(setting("reopened")), calling(setting("open")), "One moment, please.\n"
    stage.play(wrong, right)
    answer = stage.client.chat(tools=[SET], max_tokens=25)
    assert (calls_in(answer), answer["usage"]["completion_tokens"] > 25) == ([setting("open")], True)
    stage.play(text + wrong, right)
    stage.client.chat(tools=[SET], max_tokens=30)
    assert [job.max_tokens for job in stage.scripted.jobs] == [30, 30 - len(text) // 4]


def test_max_tokens_that_a_preset_forces_is_for_all_tries_together(stage):
    text = "One moment, please.\n"
    stage.play(text + calling(setting("reopened")), calling(setting("open")))
    stage.client.chat(model="capped", tools=[SET], max_tokens=500)
    assert [job.max_tokens for job in stage.scripted.jobs] == [30, 30 - len(text) // 4]


def test_where_the_feedback_does_not_fit_the_context_the_mask_follows_at_once(stage):
    stage.play(calling(setting("reopened " * 12)), calling(setting("rejected")))
    answer = stage.client.chat(model="short", tools=[SET])
    first, second = stage.scripted.jobs
    assert (first.prompt, "rejected" in second.grammar) == (second.prompt, True)
    assert answer["call_retries"]["masked"][0]["value"] == "rejected"


QUESTION = [{"role": "user", "content": "Go on."}]
FUNCTION = SET["function"]
REQUESTS = {
    "/v1/responses": {"input": QUESTION, "store": False, "tools": [{"type": "function"} | FUNCTION]},
    "/v1/messages": {
        "messages": QUESTION,
        "max_tokens": 500,
        "tools": [{"name": "set", "input_schema": FUNCTION["parameters"], "strict": True}],
    },
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_every_protocol_with_strict_tools_reports_the_tries(stage, path, stream):
    stage.play(calling(setting("reopened")), calling(setting("open")))
    response = stage.client.post(path, json={"model": "plain", "stream": stream} | REQUESTS[path])
    replies = (
        [event.get("response", event) for event in events_of(response) if event != "[DONE]"]
        if stream
        else [response.json()]
    )
    assert [reply["call_retries"]["tries"] for reply in replies if "call_retries" in reply] == [2]


def test_the_generation_log_has_an_entry_for_each_try(tmp_path):
    backend, texts = ScriptedBackend(), [calling(setting(state)) for state in ("reopened", "open")]
    model = {"model_name": model_folder(tmp_path, template=PLAIN), "backend": "scripted"}
    with served(
        {"model": model, "data_dir": tmp_path / "data", "logging": {"log_generations": True}}, backend
    ) as client:
        backend.play(*texts)
        client.chat(tools=[SET])
    entries = [
        json.loads(line) for file in (tmp_path / "data").rglob("*.jsonl") for line in file.read_text().splitlines()
    ]
    logged = [(entry["attempt"], entry["outcome"], entry["output"]) for entry in entries]
    assert logged == [(1, "rejected", texts[0]), (2, "tool_calls", texts[1])]


def test_every_start_of_a_call_s_arguments_can_be_read():
    text = '{"a": [1, {"b": "c \\" }"}, [], -2.5], "d": {}, "e": null, "f": "g"}'
    values = [read_unfinished(text[:end]) for end in range(1, len(text) + 1) if text[end - 1] in '{[",: }]']
    assert all(values[index].members for index in range(5, len(values)))
    assert values[-1].members == json.loads(text)
    inside = read_unfinished(text[: text.index("c ") + 1])
    assert (inside.last_path, inside.last_value, inside.ends_in_string) == (("a", 1, "b"), "c", True)


def test_a_continued_message_is_one_turn_with_its_rejected_try(stage):
    stage.play(" it." + calling(("set", {"state": "shut"})), calling(("set", {"state": "open"})))
    messages = [{"role": "user", "content": "Open it."}, {"role": "assistant", "content": "I will do"}]
    answer = stage.client.chat(messages=messages, tools=[SET], continue_final_message=True)
    assert calls_in(answer) == [("set", {"state": "open"})]
    assert "<|im_start|>assistant\nI will do it." in stage.scripted.jobs[-1].prompt
    assert stage.scripted.jobs[-1].prompt.count("I will do") == 1
