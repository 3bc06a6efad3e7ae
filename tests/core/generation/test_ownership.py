"""Who may read a generation that a plugin has started."""

import asyncio

import pytest
from msgspec import structs

from tabby_core.api import Conversation, GenerationRequest, Message, Route, hookimpl
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import PLAIN, model_folder

REQUEST = GenerationRequest(prompt=Conversation(messages=[Message("user", "Hello.")]))


class Routes:
    @hookimpl
    def tabby_routes(self, services):
        async def gathered(_request):
            generations = await asyncio.gather(services.generate(REQUEST), services.generate(REQUEST))
            await asyncio.sleep(0.05)  # by now the tasks that started them have ended
            return [(await generation.collect()).content for generation in generations]

        async def closed_first(_request):
            generation = await services.generate(REQUEST)
            generation.close()
            return (await generation.collect()).content

        async def closed_while_read(_request):
            generation = await services.generate(REQUEST)
            asyncio.get_running_loop().call_later(0.05, generation.close)
            return (await generation.collect()).content

        async def broken_trimmer(_request):
            await services.generate(structs.replace(REQUEST, trimmer=lambda: 1 / 0))

        handlers = (gathered, closed_first, closed_while_read, broken_trimmer)
        return [Route("GET", f"/{handler.__name__}", handler, "user") for handler in handlers]


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend("Fine.")


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("models"), template=PLAIN)
    with served({"model": {"model_name": folder, "backend": "scripted"}}, backend, Routes()) as client:
        yield client


def test_generations_that_helper_tasks_started_belong_to_the_request(client):
    assert client.get("/gathered", timeout=10).json() == ["Fine.", "Fine."]


@pytest.mark.parametrize("path", ["/closed_first", "/closed_while_read"])
def test_reading_a_closed_generation_is_an_error_and_does_not_hang(client, backend, path):
    backend.play(["Fi", 3600.0])
    assert "closed" in client.get(path, timeout=10).json()["error"]["message"]


def test_a_generation_that_fails_to_start_does_not_keep_its_model_loaded(tmp_path):
    model = {"model_name": model_folder(tmp_path, template=PLAIN), "backend": "scripted"}
    with served({"model": model}, ScriptedBackend("Fine."), Routes()) as client:
        assert client.get("/broken_trimmer").status_code == 500
        assert client.post("/v1/model/unload", timeout=10).status_code == 200
