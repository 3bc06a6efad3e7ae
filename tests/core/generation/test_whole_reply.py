"""An engine that takes a grammar for the whole reply, and may or may not obey it."""

import pytest

from tabby_core.syntax.grammar.matcher import BYTES, Grammar
from tabby_core.testing import ScriptedBackend
from tests.core.generation.support import COUNT, FORMATS, PLAN, VERDICT, written
from tests.support.client import calls_in, events_of, function_tool, named, served
from tests.support.models import ALWAYS_THINKING, PLAIN, model_folder


class GrammarBackend(ScriptedBackend):
    """Its engines take GBNF, or with a `max_seq_len` Lark, and then play their scripts whatever the grammar says."""

    def load(self, source, facts, settings, progress):
        engine = super().load(source, facts, settings, progress)
        engine.grammar_syntax = "lark" if settings.max_seq_len else "gbnf"
        return engine


@pytest.fixture(scope="module")
def backend():
    return GrammarBackend()


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    plain = {"model_name": model_folder(parent, "plain", PLAIN)}
    models = [plain, plain | {"alias": "free", "constrain_tool_calls": False}]
    models.append(plain | {"alias": "lark", "max_seq_len": 4096})
    models.append({"model_name": model_folder(parent, "thinking", ALWAYS_THINKING)})
    models += [plain | {"alias": name, "tool_format": name} for name in FORMATS]
    with served({"model": {"backend": "scripted"}, "models": models}, backend) as client:
        yield client


def reply_so_far(job):
    return job.prompt.rpartition("<|im_start|>assistant\n")[2]


@pytest.mark.parametrize("choice", ["auto", "required", named("count")], ids=["auto", "required", "named"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_valid_call_takes_one_job_with_a_grammar_and_no_opening(client, backend, name, choice):
    backend.jobs.clear()
    backend.play(written(name, ("count", 3)))
    assert calls_in(client.chat(model=name, tools=[PLAN, COUNT], tool_choice=choice)) == [("count", {"n": 3})]
    (job,) = backend.jobs
    assert (job.grammar.startswith("root ::="), job.constraint, reply_so_far(job)) == (True, None, "")
    assert "plan" in job.prompt  # so the prompt stays in the cache when tool_choice changes


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("tool", "choice"), [(COUNT, "auto"), (PLAN, "required")], ids=["strict", "forced"])
def test_an_engine_that_ignores_the_grammar_gets_no_invalid_call_out(client, backend, name, tool, choice):
    wrong = written(name, (tool["function"]["name"], "many"))
    backend.play()
    backend.script = lambda job: wrong.removeprefix(reply_so_far(job))
    response = client.ask(model=name, tools=[tool], tool_choice=choice, stream=True)
    assert "the engine did not enforce it" in events_of(response)[-1]["error"]["message"]
    assert "tool_calls" not in response.text
    assert backend.jobs[-1].grammar


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("text", ["I would rather not.", ""])
def test_text_in_place_of_a_forced_call_is_replaced_by_the_calls_opening(client, backend, name, text):
    right = written(name, ("plan", 1))
    backend.play(text)
    backend.script = lambda job: right.removeprefix(reply_so_far(job))
    answer = client.chat(model=name, tools=[PLAN], tool_choice="required")
    assert (calls_in(answer), answer["message"]["content"]) == ([("plan", {"n": 1})], None)


@pytest.mark.parametrize("tools", [[PLAN], [PLAN, COUNT]], ids=["one tool", "two"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_tries_after_one_without_a_call_keep_their_grammars(client, backend, name, tools):
    """An engine may obey and still give no call, because the grammar gives way after a name."""
    backend.jobs.clear()
    backend.play("", "", "")
    client.refusal(502, model=name, tools=tools, tool_choice="required")
    assert len(backend.jobs) == 3
    assert all(job.grammar for job in backend.jobs)


def test_the_last_try_after_one_without_a_call_is_held_to_the_schema(client, backend):
    right = written("hermes", ("plan", 1))
    backend.play("", "")
    backend.script = lambda job: right.removeprefix(reply_so_far(job))
    client.chat(model="lark", tools=[PLAN, COUNT], tool_choice="required")
    grammar, rest = Grammar(BYTES, backend.jobs[-1].grammar), right.removeprefix(reply_so_far(backend.jobs[-1]))
    assert (rest != right, grammar.accepts(rest), grammar.accepts(rest.replace("1", "true"))) == (True, True, False)


def test_an_engine_that_runs_llguidance_gets_a_grammar_that_it_can_follow(client, backend):
    right = written("hermes", ("plan", 1))
    backend.play(right)
    assert calls_in(client.chat(model="lark", tools=[PLAN], tool_choice="required")) == [("plan", {"n": 1})]
    grammar = Grammar(BYTES, backend.jobs[-1].grammar)
    assert (grammar.accepts(right), grammar.accepts("No.")) == (True, False)


def test_a_forced_call_is_checked_only_as_far_as_its_schema_makes_sense(client, backend):
    impossible = function_tool("plan", {"n": {"type": "integer", "minimum": 5, "maximum": 1}}, ["n"])
    backend.play(written("hermes", ("plan", 3)))
    assert calls_in(client.chat(tools=[impossible], tool_choice="required")) == [("plan", {"n": 3})]


@pytest.mark.parametrize("text", ["not json", '{"high": 1}', '{"high": true'])
def test_an_answer_that_ignores_its_grammar_never_finishes(client, backend, text):
    backend.play(text, text)
    assert "does not fit" in client.refusal(502, json_schema=VERDICT)["message"]
    assert client.post("/v1/completions", json={"prompt": "a", "json_schema": VERDICT}).status_code == 502


def test_the_job_after_the_budget_has_the_grammar_from_there_and_the_same_key(client, backend):
    backend.jobs.clear()
    backend.play("Hm. " * 100, '{"high": true}')
    answer = client.chat(model="thinking", json_schema=VERDICT, reasoning_budget_tokens=3)
    first, second = backend.jobs
    assert answer["message"]["content"] == '{"high": true}'
    assert ("</think>" in first.grammar, "</think>" in second.grammar, "high" in second.grammar) == (True, False, True)
    assert first.conversation_key == second.conversation_key


def test_a_forced_call_follows_text_that_the_client_began(client, backend):
    backend.play(written("hermes", ("plan", 1)))
    assert calls_in(client.chat(tools=[PLAN], tool_choice="required", response_prefix="Let me see."))
    assert "<tool_call>" in backend.jobs[-1].grammar


def test_the_operator_can_leave_calls_free_unless_they_are_strict(client, backend):
    backend.play("Hi", "Hi")
    for tool, has_grammar in ((PLAN, False), (COUNT, True)):
        client.chat(model="free", tools=[tool])
        assert bool(backend.jobs[-1].grammar) == has_grammar


def test_the_turns_of_a_conversation_share_a_key_that_others_lack(client, backend):
    def key(*texts):
        backend.play("Hi")
        roles = ("system", "user", "assistant", "user")
        client.chat(messages=[{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])
        return backend.jobs[-1].conversation_key

    assert key("Be brief.", "One") == key("Be brief.", "One", "Hi", "More") != key("Be brief.", "Two")
