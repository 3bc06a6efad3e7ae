import contextlib
import json
from dataclasses import dataclass

import httpx
import ollama
import pytest

from tabby_core.testing import serve
from tests.plugins.ollama.engines import Counting, Versatile
from tests.support.models import PLAIN, THINKING, model_folder

PLUGINS = ["hermes", "ollama", "code_completion", "kobold"]
FIM_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
# This model does not think unless it is told to.
RELUCTANT = THINKING.replace("if enable_thinking is false", "if not enable_thinking")
SEEING = PLAIN.replace(
    "message.content",
    "(message.content if message.content is string else message.content | map(attribute='text', default='<image>') "
    "| join)",
)


@dataclass
class Stage:
    backend: Versatile
    http: httpx.Client
    client: ollama.Client

    @property
    def job(self):
        return self.backend.jobs[-1]

    def post(self, route, script="Done.", **body):
        self.backend.play(script)
        return self.http.post(f"/api/{route}", json={"model": "model", "stream": False} | body)

    def lines(self, route, script="Done.", **body):
        """Stream a reply, and split it into lines at every character at which some client does."""
        response = self.post(route, script, stream=None, **body)
        assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson")
        assert response.text.endswith("\n")
        return [json.loads(line) for line in response.text.splitlines()]

    def refusal(self, route, status=400, **body):
        response = self.post(route, **body)
        assert response.status_code == status, response.text
        assert list(response.json()) == ["error"]
        return response.json()["error"]


def coder_folder(parent):
    folder = model_folder(parent, "coder", PLAIN)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] |= {id_: {"content": marker} for id_, marker in enumerate(FIM_MARKERS, 3)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def embedder_entry(parent):
    folder = model_folder(parent, "embedder", PLAIN, context_length=32)
    return {"model_name": folder, "backend": "counting", "task": "embed"}


@contextlib.contextmanager
def open_stage(*models, **config):
    backend = Versatile("Done.")
    config |= {"models": [{"backend": "scripted"} | model for model in models]}
    with (
        serve(config, [backend, Counting()], only=PLUGINS) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
        ollama.Client(server.url) as client,
    ):
        yield Stage(backend, http, client)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    reluctant = model_folder(parent, "reluctant", RELUCTANT)
    with open_stage(
        {"model_name": model_folder(parent)},
        {"model_name": reluctant, "template_vars_default": {"preserve_thinking": True}},  # this is no switch
        {"model_name": reluctant, "alias": "quiet", "template_vars_default": {"enable_thinking": False}},
        {"model_name": coder_folder(parent), "tool_format": "none"},
        {"model_name": model_folder(parent, "seeing", SEEING), "vision": True},
        embedder_entry(parent),
        network={"api_servers": ["Kobold"]},  # its routes are under /api too
    ) as stage:
        yield stage
