"""Tests real weights through the server. MLX reads about 15 tokens a second on a CPU, so the prompts are short."""

import pytest

from tabby_core.stepping.pass_times import PassTimes
from tests.support.client import calls_in, function_tool, named, served
from tests.support.models import model_folder

pytest.importorskip("mlx.core")


@pytest.fixture(scope="module")
def client(smollm2, tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("models"))
    (folder / "config.json").unlink()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).symlink_to(smollm2 / name)
    model = {"model_name": folder, "backend": "mlx"}
    with served({"model": model}) as client:
        yield client


def test_a_forced_call_is_valid_and_its_prompt_is_reused(client):
    request = {
        "text": 'Copy: {"unit": "kelvin"}',
        "tools": [function_tool("heat", {"unit": {"type": "string"}}, ["unit"])],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    answer = client.chat(**request, tool_choice=named("heat"), temperature=0)
    assert calls_in(answer) == [("heat", {"unit": "kelvin"})]
    usage = client.chat(**request, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_a_copy_is_drafted(client, monkeypatch):
    # The step loop verifies a draft only if its timings promise a gain, so here every pass seems to cost the same.
    monkeypatch.setattr(PassTimes, "measured", lambda *_: dict.fromkeys(range(1, 5), 1.0))
    body = {"prompt": "red green blue pink red green blue pink red green", "max_tokens": 6, "temperature": 0}
    answer = client.post("/v1/completions", json=body).json()
    assert answer["choices"][0]["text"] == " blue pink red green blue pink"
    assert answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
