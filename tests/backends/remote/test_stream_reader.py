import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_backends.remote.stream_events import decode_event
from tabby_backends.remote.stream_reader import CompletionStreamReader
from tabby_core.api import ApiError, Done, EngineError, Job, TokenLogprob
from tests.support.replay_engine import completion

USAGE = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}


class Chunks(list):
    put = list.append
    prompt_tokens = None
    cached_tokens = 0


def stream(*events, newline="\n"):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}{newline * 2}" for event in events).encode()


def reader(*parts, stop_texts=(), **fields):
    chunks = Chunks()
    job = Job(prompt="", max_tokens=9, **fields)
    reader = CompletionStreamReader(
        job, frozenset(stop_texts), chunks, lambda body: ApiError(body.decode()), lambda: None, decode_event
    )
    any(map(reader.feed, parts))
    return chunks, reader.done()


@given(st.lists(st.text(min_size=1)), st.integers(1, 200), st.sampled_from(["\n", "\r\n"]))
def test_any_text_survives_any_cuts(texts, size, newline):
    events = [*map(completion, texts), completion("", "length"), {"choices": [], "usage": USAGE}]
    data = b": comment\n\nevent: x\ndata:\n\n" + stream(*events, newline=newline) + b"data: [DONE]\n\n"
    chunks, done = reader(*(data[at : at + size] for at in range(0, len(data), size)))
    assert [chunk.text for chunk in chunks] == texts
    assert done == Done("length", 8, 9, 4)


def test_events_are_counted_where_the_engine_gives_no_usage():
    assert reader(stream(completion("a"), completion("b", "stop")))[1] == Done("stop", 0, None, 2)


@pytest.mark.parametrize(
    "data",
    [
        stream(completion("a")),
        stream(completion("a")) + b"data: [DONE]\n\n",
        stream(completion("a", "abort")),
        stream({"choices": 3}),
        b"data: {broken\n\n",
        b'data: {"choices": [{"text": "\xff"}]}\n\n',
        b"<html></html>\n",
    ],
)
def test_a_stream_without_a_proper_end_is_an_error(data):
    with pytest.raises(EngineError):
        reader(data)


@pytest.mark.parametrize(
    "line", [b'data: {"error": {"message": "why"}}', b'data: {"message": "why"}', b'error: {"message": "why"}']
)
def test_an_error_event_is_raised(line):
    with pytest.raises(ApiError, match="why"):
        reader(stream(completion("a")) + line + b"\n\n")


def test_vllms_logprobs_are_ranked_and_lack_the_stop_token():
    top = {"b": -3.0, "x": -0.5, "y": -1.5}
    logprobs = {"tokens": ["b", "<end>"], "token_logprobs": [-3.0, -1.0], "top_logprobs": [top, None]}
    chunks, _ = reader(stream(completion("b", "stop", logprobs=logprobs)), logprobs=2)
    assert chunks[0].logprobs == [TokenLogprob(b"b", -3.0, ((b"x", -0.5), (b"y", -1.5)))]


def test_llama_servers_logprobs_keep_their_bytes():
    token = {"id": 5, "bytes": [97], "logprob": -1.0, "top_logprobs": [{"bytes": [240], "logprob": None}]}
    chunks, _ = reader(stream(completion("a", "length", logprobs={"content": [token]})), logprobs=1)
    assert chunks[0].logprobs == [TokenLogprob(b"a", -1.0, ((b"\xf0", float("-inf")),))]


@pytest.mark.parametrize("stop", [completion("<end>"), completion("", logprobs={"content": [{"id": 2}]})])
@pytest.mark.parametrize(
    ("after", "cached"), [(completion("more"), 0), (completion("", "length") | {"usage": USAGE}, 8)]
)
def test_a_stop_token_that_the_engine_writes_ends_the_job(stop, after, cached):
    chunks, done = reader(stream(completion("a"), stop, after), stop_texts=["<end>"], stop_token_ids=frozenset({2}))
    assert [chunk.text for chunk in chunks] == ["a"]
    assert (done.reason, done.cached_tokens) == ("stop", cached)
