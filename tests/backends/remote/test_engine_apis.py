"""What reaches each kind of engine."""

import pytest

from tabby_core.api import ApiError, Constraint, ContextOverflowError, ModelFacts, Sampling
from tests.backends.remote.jobs import run, start, until
from tests.support.replay_engine import Script

OWNERS = ["vllm", "sglang", "llamacpp", "someone"]
SCHEMA = {"type": "integer"}
AS_RESPONSE_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}
GBNF = 'root ::= "a"'


@pytest.fixture
def sent(load, replay):
    async def sent(owner, *args, **fields):
        await run(await load({"owned_by": owner}), *args, **fields)
        return replay.requests[-1].body

    return sent


@pytest.mark.parametrize("owner", OWNERS)
async def test_nothing_is_left_to_the_engines_defaults(sent, owner):
    body = await sent(owner, [5, 6], None)
    neutral = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert body.items() >= (neutral | {"prompt": [5, 6], "model": "replay"}).items()
    assert body["top_k"] == (0 if owner == "llamacpp" else -1)
    assert body["max_tokens"] > 16
    assert None not in body.values()


@pytest.mark.parametrize("owner", OWNERS)
async def test_special_tokens_show_when_asked_for(sent, owner):
    body = await sent(owner, keep_tokens=("<call>",))
    assert body["skip_special_tokens"] is body["spaces_between_special_tokens"] is False
    assert body.get("preserved_tokens") == (None if owner in ("vllm", "sglang") else ["<call>"])
    assert (await sent(owner))["skip_special_tokens"] is True


async def test_samplers_in_vllms_spelling(sent):
    sampling = Sampling(
        temperature=0, top_p=0, seed=0, logit_bias={7: 2}, banned_tokens=(8,), allowed_tokens=(7,), min_tokens=500
    )
    body = await sent("vllm", sampling=sampling, stop_token_ids=frozenset({2}))
    expected = {"temperature": 0, "seed": 0, "logit_bias": {"7": 2, "8": -100}, "allowed_token_ids": [7]}
    assert body.items() >= (expected | {"min_tokens": 100, "stop_token_ids": [2]}).items()
    assert 0 < body["top_p"] < 1e-3


async def test_samplers_in_llama_servers_spelling(sent):
    sampling = Sampling(seed=2**32 - 1, repetition_penalty=1.2, temperature_last=True, ban_eos_token=True)
    body = await sent("llamacpp", [5], sampling=sampling, stop_token_ids=frozenset({2}))
    assert body.items() >= {"repeat_penalty": 1.2, "repeat_last_n": 101, "logit_bias": {"2": False}}.items()
    assert body["samplers"][-1] == "temperature"
    assert body["seed"] < 2**32 - 1


@pytest.mark.parametrize(
    ("owner", "key"), [("vllm", "add_special_tokens"), ("sglang", "add_special_tokens"), ("llamacpp", "add_special")]
)
async def test_the_engine_encodes_text_with_one_bos(sent, replay, owner, key):
    def tokenize(request):
        text = request.body["content" if owner == "llamacpp" else "prompt"]
        return 200, {"tokens": [1] * request.body[key] + [1] * text.startswith("<s>") + [9]}

    replay.routes["/tokenize"] = tokenize
    assert (await sent(owner, "<s>Hi"))["prompt"] == (await sent(owner, "Hi"))["prompt"] == [1, 9]


@pytest.mark.parametrize("owner", OWNERS)
async def test_text_goes_as_it_is_to_an_engine_that_cannot_encode(sent, owner):
    body = await sent(owner, "<s>Hi")
    assert (body["prompt"], body["add_special_tokens"]) == ("<s>Hi", False)


@pytest.mark.parametrize(("asked", "clamped"), [(None, 40), (10**9, 40), (7, 7)])
async def test_max_tokens_is_clamped_by_the_engines_count(load, replay, asked, clamped):
    replay.routes["/tokenize"] = {"tokens": [9] * 60}
    await run(await load({"owned_by": "sglang", "max_model_len": 100}), "text", asked)
    assert replay.requests[-1].body["max_tokens"] == clamped


async def test_counts_are_known_before_the_end(load, replay):
    replay.routes["/tokenize"] = {"tokens": [9] * 60}
    replay.script = Script(events=[{"prompt_progress": {"cache": 50}}], end="hang")
    output = await start(await load({"owned_by": "llamacpp"}))
    await until(lambda: output.cached_tokens)
    assert (output.prompt_tokens, output.cached_tokens) == (60, 50)


async def test_max_seq_len_binds_text_that_the_engine_counted(load, replay):
    replay.routes["/tokenize"] = {"tokens": [9] * 60}
    with pytest.raises(ContextOverflowError, match="60 tokens, and the prompt has 60"):
        await run(await load({"owned_by": "vllm", "max_model_len": 100}, max_seq_len=60))
    assert not replay.requests


async def test_max_tokens_is_clamped_by_the_engines_refusal(load, replay):
    message = "maximum context length is 4096 tokens: 4000 tokens from the input messages, 8192 for the completion"
    replay.queue.append(Script(status=400, body={"message": message}))
    outcome = await run(await load(facts=ModelFacts(context_length=8192), remote_retries=0), "text", None)
    assert outcome.said == "Hello, world"
    assert [request.body["max_tokens"] for request in replay.requests] == [8192, 96]


async def test_an_engine_that_refuses_every_max_tokens_has_no_room(load, replay):
    replay.script = Script(status=400, body={"message": "max_tokens does not fit the context window"})
    with pytest.raises(ContextOverflowError):
        await run(await load(), "text", 8)
    assert [request.body["max_tokens"] for request in replay.requests] == [8, 4, 2, 1]


@pytest.mark.parametrize(
    ("owner", "constraint", "fields"),
    [
        ("vllm", Constraint("json_schema", SCHEMA), AS_RESPONSE_FORMAT),
        ("vllm", Constraint("regex", "a+"), {"structured_outputs": {"regex": "a+"}}),
        ("vllm", Constraint("grammar", GBNF), {"structured_outputs": {"grammar": GBNF}}),
        ("sglang", Constraint("json_schema", SCHEMA), AS_RESPONSE_FORMAT),
        ("sglang", Constraint("regex", "a+"), {"regex": "a+"}),
        ("sglang", Constraint("grammar", GBNF), {"ebnf": GBNF}),
    ],
)
async def test_constraints_are_passed_on(sent, owner, constraint, fields):
    assert (await sent(owner, constraint=constraint)).items() >= fields.items()


@pytest.mark.parametrize(
    ("owner", "constraint"),
    [
        ("someone", Constraint("json_schema", SCHEMA)),
        ("llamacpp", Constraint("regex", "a+")),
        ("llamacpp", Constraint("grammar", 'start: "a"')),
        *((owner, Constraint("grammar", f"%llguidance {{}}\n{GBNF}")) for owner in OWNERS),
    ],
)
async def test_a_constraint_that_would_not_hold_never_reaches_the_engine(sent, replay, owner, constraint):
    with pytest.raises(ApiError) as caught:
        await sent(owner, constraint=constraint)
    assert caught.value.status == 400
    assert not replay.requests


async def test_the_operator_can_name_an_engine_behind_a_proxy(load):
    assert not (await load()).constraints
    assert (await load(remote_engine="llama-server")).constraints == {"json_schema", "grammar"}
