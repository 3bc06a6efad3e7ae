"""Each engine's ways to say no. The sizes are a context of 4096 and a request for 1000 tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_backends.remote.failures import TooManyTokensError, read_refusal
from tabby_core.api import ApiError, ContextOverflowError

LIMIT = "This model's maximum context length is 4096 tokens"


def refusal(message, status=400, **fields):
    return read_refusal(json.dumps({"error": {"message": message} | fields}), status, "")


@pytest.mark.parametrize(
    ("message", "prompt_tokens"),
    [
        (f"{LIMIT}. However, your prompt contains 5000 input tokens, even without any output tokens.", 5000),
        (f"{LIMIT}. However, your prompt contains at least 4097 input tokens, even without any output tokens.", None),
        (f"{LIMIT}. However, your prompt contains 900000 characters.", None),
        (f"{LIMIT}. However, you requested 6000 tokens (5000 in the messages, 1000 in the completion).", 5000),
        ("The decoder prompt (length 5000) is longer than the maximum model length of 4096.", 5000),
        ("Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens).", 5000),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", 5000),
        ("request (5000 tokens) exceeds the available context size (4096 tokens)", 5000),
    ],
)
def test_a_prompt_that_does_not_fit(message, prompt_tokens):
    error = refusal(message)
    assert type(error) is ContextOverflowError
    assert (error.prompt_tokens, error.limit) == (prompt_tokens, 4096)


def test_llama_servers_sizes_are_fields():
    error = refusal("too long", 500, type="exceed_context_size_error", n_prompt_tokens=5000, n_ctx=4096)
    assert (error.status, error.prompt_tokens, error.limit) == (400, 5000, 4096)


@pytest.mark.parametrize(
    ("message", "asked", "next_try"),
    [
        (f"{LIMIT}. However, you requested 5000 tokens (4000 in the messages, 1000 in the completion).", 1000, 96),
        (f"{LIMIT}: 4000 tokens from the input messages and 1000 tokens for the completion.", 1000, 96),
        (f"'max_tokens' is too large: 1000. {LIMIT} and your request has 4000 input tokens.", 1000, 96),
        (f"{LIMIT}. You requested 1000 output tokens and your prompt contains at least 3097 input tokens.", 1000, 500),
        ("max_tokens=9000 cannot be greater than max_model_len=4096.", 9000, 4096),
        ("max_tokens does not fit the context window", 1, 0),
    ],
)
def test_a_prompt_that_fits_with_less_output(message, asked, next_try):
    error = refusal(message)
    assert isinstance(error, TooManyTokensError)
    assert error.shrink(asked) == next_try


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (400, 400),
        (422, 400),
        (413, 413),
        (429, 429),
        (401, 502),
        (403, 502),
        (404, 502),
        (301, 502),
        (500, 502),
        (503, 503),
        (504, 504),
    ],
)
def test_a_status_and_an_events_code_mean_the_same(theirs, ours):
    assert refusal("no", theirs).status == refusal("no", None, code=theirs).status == ours


@pytest.mark.parametrize(
    "body",
    [
        '{"error": {"message": "bad top_p"}}',
        '{"object": "error", "message": "bad top_p"}',
        '{"error": "bad top_p"}',
        '{"detail": [{"msg": "bad top_p"}]}',
        "<h1>bad\ntop_p</h1>",
    ],
)
def test_the_engines_words_are_passed_on(body):
    assert "bad top_p" in read_refusal(body, 400, "").message


@pytest.mark.parametrize("status", [400, 401, 429, 500, 503])
@pytest.mark.parametrize("padding", [0, 490])
def test_the_key_is_never_passed_on(status, padding):
    message = read_refusal(json.dumps({"message": "x" * padding + "sk-secret-key"}), status, "sk-secret-key").message
    assert "sk-s" not in message


@pytest.mark.parametrize("address", ["10.20.30.40:8000", "gpu-node.internal:8000", "[fd00::1234]:8000"])
def test_an_address_is_not_passed_on_wherever_a_long_message_is_cut(address):
    for padding in range(470, 500):
        assert address[:4] not in refusal(f"{'x' * padding} {address} and more").message


def test_a_limit_that_looks_like_an_address_still_marks_an_overflow():
    assert refusal("the prompt exceeds max_model_len:4096").code == "context_length_exceeded"


JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from([LIMIT, "exceed_context_size_error"]),
    lambda inner: st.dictionaries(st.sampled_from(["error", "message", "code", "type", "n_ctx", "detail"]), inner),
)


@given(JSON.map(json.dumps) | st.text(), st.sampled_from([None, 400, 500]))
def test_any_body_is_an_error_of_bounded_size(body, status):
    error = read_refusal(body, status, "")
    assert isinstance(error, ApiError)
    assert 400 <= error.status < 600
    assert len(error.message) < 700


@pytest.mark.parametrize("key", ["x", "0", "length"])
def test_a_placeholder_for_a_key_does_not_hide_an_overflow(key):
    error = read_refusal(json.dumps({"message": f"{LIMIT}. Your prompt contains 5000 input tokens."}), 400, key)
    assert isinstance(error, ContextOverflowError)
    assert (error.prompt_tokens, error.limit) == (5000, 4096)
