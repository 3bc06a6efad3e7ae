"""The context managers that plugins give in `tabby_lifespans`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx
import pytest

from tabby_core import testing
from tabby_core.api import ApiError, RequestFilter, Route, SetupError, hookimpl
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.services import lifespans
from tabby_core.services.server import open_services
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.waiting import wait_until


class Refuser(RequestFilter):
    async def apply(self, request, caller):
        raise ApiError("the filter is still there")


class Holder:
    """A plugin that notes when its lifespan starts and ends, and how many models are loaded then."""

    def __init__(self, name, notes, fault=None):
        self.__name__, self.notes, self.fault = name, notes, fault

    @hookimpl
    def tabby_lifespans(self, services):
        @asynccontextmanager
        async def lifespan(name, fault):
            if fault == "start":
                raise OSError("no database")
            self.notes.append(f"enter {name}")
            async with asyncio.TaskGroup():
                yield
            self.notes.append(f"leave {name} with {len(services.models.loaded())}")
            if fault == "hang":
                await asyncio.Event().wait()
            if fault == "end":
                raise OSError("the disk is full")

        return [lifespan(self.__name__, None), *([lifespan("faulty", self.fault)] if self.fault else [])]

    @hookimpl
    def tabby_routes(self, services):
        async def name(request):
            return self.__name__

        if self.fault == "start":
            return [Route("GET", "/own", name), Route("GET", "/shared", name)]
        return [Route("GET", "/shared", name, gives_way=True)]

    @hookimpl
    def tabby_request_filters(self, services):
        return [Refuser()] if self.fault == "start" else []


@pytest.fixture
def config(folder):
    return {"model": {"model_name": folder, "backend": "scripted"}}


def test_they_are_left_after_the_last_request_and_before_the_models_close(config, monkeypatch):
    notes, backend = [], ScriptedBackend(["One, ", 0.3, "two."])

    async def close(_engine):
        notes.append("close")

    monkeypatch.setattr(testing.scripted._ScriptedEngine, "close", close)
    plugins = backend, Holder("b", notes), Holder("a", notes)
    with ThreadPoolExecutor() as pool, testing.serve(config, plugins, only=[]) as server:
        server.services.subscribe(lambda finished: notes.append(finished.outcome))
        pool.submit(httpx.post, f"{server.url}/v1/completions", json={"prompt": "Count."}, timeout=60)
        wait_until(lambda: backend.jobs)
    assert notes == ["enter a", "enter b", "stop", "leave b with 1", "leave a with 1", "close"]


def test_a_plugin_whose_lifespan_fails_loses_its_routes_and_filters(config, backend, monkeypatch, log):
    class Installed(Plugins):
        """Plugins that are passed as objects are required, and installed ones are not."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            for plugin in self.all:
                plugin.required = False

    monkeypatch.setattr(testing.serving, "Plugins", Installed)
    notes = []
    with served(config, backend, Holder("bad", notes, "start"), Holder("good", notes), only=[]) as client:
        assert log.having("Plugin 'bad' failed to load and is skipped: OSError: no database")
        assert notes == ["enter bad", "leave bad with 0", "enter good"]
        assert (client.get("/own").status_code, client.get("/shared").json()) == (404, "good")
        assert "/own" not in client.get("/openapi.json").json()["paths"]
        assert client.ask().status_code == 200


def test_a_required_plugin_s_failure_stops_the_start(config, backend):
    notes = []
    plugins = Holder("a", notes), Holder("bad", notes, "start")
    with pytest.raises(SetupError, match="'bad' failed to load: OSError"), served(config, backend, *plugins, only=[]):
        pass
    assert notes[-1] == "leave a with 0"


@pytest.mark.parametrize(("fault", "logged"), [("hang", "has not ended in time"), ("end", "the disk is full")])
def test_one_that_hangs_or_fails_as_it_ends_stops_no_other(config, backend, monkeypatch, log, fault, logged):
    monkeypatch.setattr(lifespans, "SECONDS_TO_LEAVE", 0.2)
    notes = []
    with served(config, backend, Holder("a", notes), Holder("b", notes, fault), only=[]):
        pass
    assert "leave a with 1" in notes
    assert log.having("plugin 'b'", logged)


def test_a_command_enters_them_too():
    notes = []
    plugins = Plugins([], [Holder("a", notes)])

    async def command():
        async with open_services(Configuration(plugins, read_files=False)):
            notes.append("work")

    asyncio.run(command())
    assert notes == ["enter a", "work", "leave a with 0"]
