import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.client import Client, named
from tests.support.llama_server import llama_server
from tests.support.process import serve_process
from tests.support.schemas.forced_calls import TASKS, is_valid
from tests.support.weights.gguf import smollm2_gguf

pytestmark = pytest.mark.llamacpp


def test_three_backends_answer_and_call_while_a_fourth_model_loads_and_unloads(smollm2, tmp_path):
    shutil.copy(smollm2_gguf(), tmp_path / "fourth.gguf")
    question, tool = TASKS[0]
    with llama_server(context=2048, slots=1) as engine:
        models = [
            {"model_name": smollm2, "alias": "transformers"},
            {"model_name": smollm2_gguf(), "alias": "llamacpp"},
            {"model_name": smollm2, "alias": "remote", "remote_url": engine.url},
        ]
        config = {"model": {"model_dir": tmp_path, "threads": 1}, "models": models}
        with (
            serve_process(config) as server,
            Client(base_url=server.url, timeout=300) as client,
            ThreadPoolExecutor() as pool,
        ):

            def use(name):
                answer = client.chat("What is the capital of France?", model=name, temperature=0, max_tokens=20)
                call = client.chat(question, model=name, tools=[tool], tool_choice=named("get_weather"), seed=1)
                return "Paris" in answer["message"]["content"], is_valid(call["message"]["tool_calls"], tool)

            uses = [pool.submit(use, model["alias"]) for model in models]
            is_busy = True
            while is_busy:
                assert "finished" in client.post("/v1/model/load", json={"model_name": "fourth.gguf"}).text
                assert len(client.get("/v1/models").json()["data"]) == 4
                assert client.post("/v1/model/unload", json={"model_name": "fourth.gguf"}).status_code == 200
                is_busy = bool(wait(uses, timeout=2).not_done)
            assert [use.result() for use in uses] == [(True, True)] * 3
            assert all(f"Loaded {model['alias']} on {model['alias']}" in server.log() for model in models)
