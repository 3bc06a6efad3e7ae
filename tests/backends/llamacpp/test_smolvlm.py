"""Tests images over HTTP on the real SmolVLM, whose projector lies beside the file that the config names."""

import pytest

from tests.support.client import calls_in, function_tool, named, served
from tests.support.images import data_url
from tests.support.weights.gguf import smolvlm_gguf

pytestmark = pytest.mark.llamacpp

QUESTION = "What color is this? Answer with one word."


def shown(colour, text=QUESTION, size=(64, 64)):
    return [{"type": "image_url", "image_url": {"url": data_url(colour, size)}}, {"type": "text", "text": text}]


@pytest.fixture(scope="module")
def client():
    model = {"model_name": smolvlm_gguf()[0], "threads": 1, "isolate": False, "max_seq_len": 1024}
    with served({"model": model | {"tool_format": "hermes"}}) as client:
        yield client


def test_it_names_the_colours_of_two_images_behind_the_same_words(client):
    red, blue, again = (client.chat(shown(colour), temperature=0, max_tokens=3) for colour in ("red", "blue", "red"))
    assert "red" in red["message"]["content"].lower()
    assert "blue" in blue["message"]["content"].lower()
    assert again["message"] == red["message"]
    assert red["usage"]["prompt_tokens"] > client.chat(QUESTION, max_tokens=1)["usage"]["prompt_tokens"] + 2 * 16
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == red["usage"]["prompt_tokens"] - 1


def test_a_forced_call_about_an_image_is_valid(client):
    tool = function_tool("paint", {"color": {"enum": ["red", "blue"]}}, ["color"])
    answer = client.chat(shown("blue"), tools=[tool], tool_choice=named("paint"), temperature=0)
    assert calls_in(answer) in ([("paint", {"color": colour})] for colour in ("red", "blue"))


@pytest.mark.parametrize("size", [(1, 1), (20_000, 1), (1, 3000)], ids=str)
def test_an_image_that_is_a_dot_or_a_line_is_counted(client, size):
    """mtmd would end the process as it scaled such an image. The error comes after its tokens are counted."""
    error = client.refusal(text=shown("red", "word " * 1000, size))
    assert error["code"] == "context_length_exceeded"
