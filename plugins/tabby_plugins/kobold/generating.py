"""Serves the routes that generate, and those that check or abort a generation by the client's name for it (genkey)."""

import asyncio
from collections.abc import AsyncGenerator

from tabby_core.api import ApiError, Content, EventStream, Finish, Generation, HttpRequest, JsonObject, Services, sse
from tabby_plugins.kobold.request import GenerateRequest, GenkeyRequest


class _Run:
    """One generation and its text so far. Another request may abort it at any time, even before it has started."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self._generation: Generation | None = None
        self._is_aborted = False

    def start(self, generation: Generation) -> None:
        self._generation = generation
        if self._is_aborted:
            generation.close()

    def abort(self) -> None:
        self._is_aborted = True
        if self._generation:
            self._generation.close()

    async def read(self) -> AsyncGenerator[str, None]:
        """Yield the text as it comes. An abort ends it without an error."""
        assert self._generation
        try:
            async for events in self._generation:
                if isinstance(events[-1], Finish):
                    self.finish_reason = events[-1].reason
                if text := "".join(event.text for event in events if type(event) is Content):
                    self.pieces.append(text)
                    yield text
        except ApiError:  # reading a closed generation raises this
            if not self._is_aborted:
                raise
        self.finish_reason = self.finish_reason or "abort"

    def results(self) -> JsonObject:
        ending = {"finish_reason": self.finish_reason} if self.finish_reason else {}
        return {"results": [{"text": "".join(self.pieces)} | ending]}

    async def events(self) -> AsyncGenerator[bytes, None]:
        async for text in self.read():
            yield sse({"token": text}, "message")
        yield sse({"token": "", "finish_reason": self.finish_reason}, "message")


class GenerationHandlers:
    """Starts runs, and finds them again by their genkeys.

    A genkey belongs to the API key that sent it, so nobody can read or abort another user's generation. A run is kept
    only while its request is open, so the server's limits on requests also bound this memory.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[_Run, tuple[str, str]] = {}  # each with its API key's id and its genkey, oldest first

    async def generate(self, http: HttpRequest) -> JsonObject:
        run = await self._start(http)
        async for _ in run.read():
            pass
        return run.results()

    async def stream(self, http: HttpRequest) -> EventStream:
        run = await self._start(http)
        return EventStream(run.events())

    async def check(self, http: HttpRequest) -> JsonObject:
        runs = self._runs_of(http)
        return runs[-1].results() if runs else {"results": []}

    async def abort(self, http: HttpRequest) -> JsonObject:
        for run in self._runs_of(http):
            run.abort()
        return {"success": True}

    async def _start(self, http: HttpRequest) -> _Run:
        """Start a run. It is registered first, so that an abort finds it even while the model loads."""
        body: GenerateRequest = http.body
        request = body.translate()
        run = _Run()
        self._runs[run] = _identity(http)
        # The request's task ends however the request does, even if the client leaves before its stream has begun.
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _task: self._runs.pop(run))
        run.start(await self._services.generate(request))
        return run

    def _runs_of(self, http: HttpRequest) -> list[_Run]:
        wanted = _identity(http)
        return [run for run, identity in self._runs.items() if identity == wanted]


def _identity(http: HttpRequest) -> tuple[str, str]:
    """Return the API key's id and the genkey, which is empty for a front end that sends none."""
    body: GenerateRequest | GenkeyRequest = http.body
    return http.key_id, body.genkey or http.query.get("genkey", "")
