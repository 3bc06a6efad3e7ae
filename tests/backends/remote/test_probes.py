"""Finding out which grammars an engine takes, and whether it is well."""

import logging

import pytest

from tabby_backends.remote import monitor
from tabby_core.api import ApiError, Sampling
from tests.backends.remote.jobs import run, until
from tests.support.replay_engine import Script, completion

GBNF, LARK = 'root ::= "a"', 'start: "a"'
OBEYS, REFUSES = (200, completion("z", "length")), (400, {"error": {"message": "no such syntax"}})


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_WHILE_WELL", 0.02)
    monkeypatch.setattr(monitor, "SECONDS_WHILE_FAULTY", 0.02)


def taking(mark, otherwise=REFUSES):
    """Return the answers of an engine that takes only the grammars that hold this mark."""
    return lambda request: OBEYS if mark in str(request.body) else otherwise


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("answer", "syntax", "logged", "probes"),
    [
        (taking("::="), "gbnf", "grammars in GBNF", 1),
        (taking("start:"), "lark", "grammars in Lark", 2),
        (taking("start:", (500, "backend mismatch")), "lark", "grammars in Lark", 2),
        (taking("neither"), None, "get no grammar", 2),
        (lambda request: (200, completion(" 4")), None, "get no grammar", 1),
    ],
)
async def test_the_syntax_is_found_once_and_logged(load, replay, caplog, owner, answer, syntax, logged, probes):
    caplog.set_level(logging.INFO)
    replay.answer_probe, polls = answer, []
    replay.routes["/readiness"] = lambda request: polls.append(request) or (404, "")
    engine = await load({"owned_by": owner})
    assert (engine.grammar_syntax, logged in caplog.text) == (syntax, True)
    await until(lambda: len(polls) > 2)
    assert len(replay.probes) == probes
    assert "::=" in str(replay.probes[0].body)  # or a vLLM that chooses its backend would keep llguidance


@pytest.mark.parametrize(
    ("owner", "backend", "setting", "syntax"),
    [
        ("llamacpp", None, "auto", "gbnf"),
        ("someone", None, "auto", None),
        ("sglang", "llguidance", "auto", "lark"),
        ("sglang", "outlines", "auto", None),
        ("vllm", None, "lark", "lark"),
        ("llamacpp", None, "none", None),
    ],
)
async def test_no_grammar_is_tried_where_the_answer_is_known(load, replay, owner, backend, setting, syntax):
    replay.routes["/server_info"] = {"grammar_backend": backend}
    engine = await load({"owned_by": owner}, remote_grammar=setting)
    assert (engine.grammar_syntax, len(replay.probes)) == (syntax, 0)


async def test_the_syntax_is_found_again_after_a_restart(load, replay):
    replay.answer_probe = taking("::=")
    engine = await load({"owned_by": "vllm"})
    await replay.stop()
    await until(engine.fault)
    replay.answer_probe = taking("start:")
    await replay.start()
    await until(lambda: engine.grammar_syntax == "lark")


async def test_an_engine_that_is_busy_at_first_is_asked_again(load, replay):
    replay.answer_probe = lambda request: (429, "busy")
    engine = await load({"owned_by": "vllm"})
    assert (engine.fault(), engine.grammar_syntax) == (None, None)
    replay.answer_probe = taking("::=")
    await until(lambda: engine.grammar_syntax == "gbnf")


@pytest.mark.parametrize(
    ("owner", "grammar", "fields"),
    [
        ("vllm", LARK, {"structured_outputs": {"grammar": LARK}}),
        ("sglang", GBNF, {"ebnf": GBNF}),
        ("llamacpp", GBNF, {"grammar": GBNF}),
        ("llamacpp", LARK, {"grammar": "%llguidance {}\n" + LARK}),
    ],
)
async def test_a_grammar_and_a_conversation_key_are_passed_on(load, replay, owner, grammar, fields):
    await run(await load({"owned_by": owner}), grammar=grammar, conversation_key="abc")
    assert replay.requests[-1].body.items() >= fields.items()
    assert replay.requests[-1].headers["x-session-id"] == "abc"


@pytest.mark.parametrize("status", [400, 500])
async def test_a_job_goes_on_without_a_grammar_that_the_engine_refuses(load, replay, status):
    replay.queue.append(Script(status=status))
    assert (await run(await load({"owned_by": "vllm"}), grammar=GBNF)).said == "Hello, world"
    assert ["structured_outputs" in request.body for request in replay.requests] == [True, False]


@pytest.mark.parametrize("owner", ["vllm", "someone"])
@pytest.mark.parametrize(
    "fields",
    [
        {"sampling": Sampling(logit_bias=dict.fromkeys(range(1000), 1), banned_tokens=tuple(range(1000, 1025)))},
        {"stop_token_ids": frozenset(range(129))},
    ],
)
async def test_more_tokens_than_vllm_survives_never_reach_it(load, replay, owner, fields):
    with pytest.raises(ApiError, match="takes at most") as caught:
        await run(await load({"owned_by": owner}), **fields)
    assert (caught.value.status, len(replay.requests)) == (400, 0)


async def test_a_router_that_takes_no_token_ids_gets_advice(load, replay):
    replay.script = Script(status=400, body="prompt: data did not match any variant of untagged enum StringOrArray")
    with pytest.raises(ApiError, match="Use vllm-router") as caught:
        await run(await load(), [1, 2])
    assert caught.value.status == 502


@pytest.mark.parametrize("status", [400, 429, 500, 503])
@pytest.mark.parametrize("address", ["http://gpu7.internal:8001/v1", "gpu7.internal:8001", "10.0.7.7"])
async def test_a_replicas_address_goes_to_the_log_at_most(load, replay, caplog, status, address):
    replay.script = Script(status=status, body=f"error sending request for ({address})")
    with pytest.raises(ApiError) as caught:
        await run(await load(remote_retries=0))
    assert "7." not in caught.value.message
    assert status < 500 or address in caplog.text


@pytest.mark.parametrize(
    ("owner", "path"), [("vllm", "/readiness"), ("sglang", "/health_generate"), ("llamacpp", "/slots"), ("vllm", None)]
)
async def test_an_engine_that_lists_models_and_cannot_generate_has_a_fault(load, replay, monkeypatch, owner, path):
    monkeypatch.setattr(monitor, "SECONDS_OF_QUIET", 0)
    engine = await load({"owned_by": owner})

    def answer_with(status):
        answer = status, completion("4") if status == 200 else "worker http://10.0.7.7 is down"
        if path:
            replay.routes[path] = lambda request: answer
        else:
            replay.answer_probe = lambda request: answer

    answer_with(503)
    await until(engine.fault)
    assert "10.0" not in engine.fault()
    answer_with(200)
    await until(lambda: engine.fault() is None)


async def test_an_engine_of_unknown_kind_is_never_asked_for_a_token(load, replay, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_OF_QUIET", 0)
    polls = []
    replay.routes["/health_generate"] = lambda request: polls.append(request) or (404, "")
    engine = await load()
    await until(lambda: len(polls) > 2)
    assert (engine.fault(), len(replay.probes)) == (None, 0)
