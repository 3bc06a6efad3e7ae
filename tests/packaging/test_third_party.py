"""A third party's way from a model folder to a served call, with nothing but wheels."""

import json
import sys

import httpx
import openai
import pytest

from tests.core.authoring.templates import TAGGED
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.replay_engine import Script, replay_process

pytestmark = pytest.mark.packaging

OUTPUT = "Looking.<run tool='get_tide'><set key='port'>Brest, the outer harbour</set><set key='days'>2</set></run>"
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
REQUEST = {
    "model": "model",
    "messages": [{"role": "user", "content": "When is high water?"}],
    "tools": [
        {"type": "function", "function": {"name": "get_tide", "description": "Tides.", "parameters": PARAMETERS}}
    ],
}


def test_a_drafted_plugin_streams_calls_and_is_derived_when_left_out(dist, environment):
    wheel, tabby_core = next(dist.glob("*.whl")), environment.tabby_core
    model, package = model_folder(environment.folder, template=TAGGED), environment.folder / "tabby-format-acme"
    environment.install(f"{wheel}[testing]")
    assert "derived from the template" in environment.run(tabby_core, "inspect", model)

    environment.run(tabby_core, "new-plugin", "format", "acme", "--from-model", model)
    environment.run(sys.executable, "-m", "build", "--no-isolation", cwd=package)
    environment.install(f"{next(package.glob('dist/*.whl'))}[test]")
    environment.run(environment.python, "-m", "pytest", cwd=package)
    assert json.loads(environment.run(tabby_core, "inspect", "--json", model))["tool_format"] == "acme"

    with replay_process(Script(text=OUTPUT)) as engine:
        config = {"model": {"model_name": model, "remote_url": engine.url}}
        with serve_process(config, program=[tabby_core]) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**REQUEST, stream=True)]
        fragments = [call.function for delta in deltas for call in delta.tool_calls or ()]
        assert len(fragments) > 2
        assert fragments[0].name == "get_tide"
        arguments = json.loads("".join(fragment.arguments for fragment in fragments))
        assert arguments == {"port": "Brest, the outer harbour", "days": 2}
        assert "".join(delta.content or "" for delta in deltas) == "Looking."

        with serve_process(config, "--plugins", "remote,hermes", program=[tabby_core]) as server:
            answer = httpx.post(f"{server.url}/v1/chat/completions", json=REQUEST).json()
        (call,) = answer["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == arguments
