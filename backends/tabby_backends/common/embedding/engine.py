"""An `Engine` for any `EmbeddingModel`: a thread that owns the model, and batches the inputs of all requests.

If the model's process crashes, the thread loads it again. Only the request that caused the crash fails.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tabby_backends.common.embedding.batches import ReadyInput, Request, groups, next_batch
from tabby_backends.common.embedding.inputs import Input, Pair
from tabby_backends.common.embedding.model import Description, Rows
from tabby_core.api import ApiError, CountedList, EngineError, Progress
from tabby_core.stepping import threaded_engine
from tabby_core.stepping.model_process import Loader, host_model
from tabby_core.stepping.runner import RunnerLostError
from tabby_core.stepping.settings import SteppingSettings
from tabby_core.stepping.threaded_engine import ThreadedEngine

# Text beyond this many characters for each token of the context is never looked at. Without a bound, a huge query of
# blanks would be tokenized whole for each of its documents.
MOST_CHARACTERS_PER_TOKEN = 256


class EmbeddingEngine(ThreadedEngine[Request]):
    """Serves the model that `load(*arguments, progress)` makes. A backend makes it in `load`, which then blocks."""

    def __init__(self, load: Loader, *arguments: object, settings: SteppingSettings, progress: Progress) -> None:
        self.tasks = frozenset({settings.task})
        self._load = partial(host_model, load, arguments, progress, isolate=settings.isolate)
        self._requests: deque[Request] = deque()  # in the order of their turns; only the engine's thread uses it
        super().__init__("tabby-embedding")

    async def embed(self, inputs: Sequence[list[int] | str], prompt_name: str = "") -> list[Sequence[float]]:
        most = self._most_characters
        rows = await self._run([one[:most] if isinstance(one, str) else one for one in inputs], prompt_name)
        shortened = (index for index, one in enumerate(inputs) if isinstance(one, str) and len(one) > most)
        return CountedList(rows, rows.prompt_tokens, {*(rows.truncated or ()), *shortened})

    async def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        most = self._most_characters
        query, is_query_cut = query[:most], len(query) > most
        rows = await self._run([Pair(query, document[:most]) for document in documents], prompt_name="")
        shortened = (index for index, document in enumerate(documents) if is_query_cut or len(document) > most)
        return CountedList((row[0] for row in rows), rows.prompt_tokens, {*(rows.truncated or ()), *shortened})

    async def close(self) -> None:
        self._stop("the model was unloaded")
        self._model.abort()
        await super().close()

    async def _run(self, inputs: list[Input], prompt_name: str) -> CountedList[list[float]]:
        """Hand a request to the engine's thread and await its rows. Kill the model's process if a pass hangs."""
        if not inputs:
            return CountedList([], 0)
        request = Request(inputs, prompt_name)
        with self._accepting():
            self._inbox.put(request)
        result = asyncio.wrap_future(request.result)
        try:
            while True:
                done, _ = await asyncio.wait([result], timeout=threaded_engine.HEARTBEAT_SECONDS)
                if done:
                    return result.result()
                if self._is_stuck():
                    self._model.abort()
        finally:
            result.cancel()  # This reaches the request, whose remaining inputs are then dropped.

    def _load_model(self) -> None:
        self._model = self._load()
        self.process_id = self._model.pid
        described: Description = self._model.call("describe")
        self._limits = described.limits
        self.max_batch_size = described.limits.inputs
        self.device = described.device
        self.context_length = described.context_length
        self.prompt_names = described.prompt_names
        self._most_characters = described.context_length * MOST_CHARACTERS_PER_TOKEN

    def _close_model(self) -> None:
        self._model.close()

    def _fail_waiting(self, reason: str) -> None:
        self._take_arrivals()
        while self._requests:
            self._requests.pop().fail(EngineError(reason, status=503))

    def _take_arrivals(self, *, wait: bool = False) -> None:
        requests = (*self._requests, *self._arrivals(wait=wait))
        self._requests = deque(request for request in requests if not request.result.done())

    def _serve(self) -> None:
        while self._stopped is None:
            self._take_arrivals()
            if self._requests:
                self._step()
            elif self._stopped is None:
                self._take_arrivals(wait=True)
                self._model.call("describe")  # This finds a crash while idle, before a request is blamed for it.

    def _step(self) -> None:
        # An `ApiError` is dropped here, because `_call` has already failed its request or marked it to run alone.
        for group in groups([request for request in self._requests if not request.ready]):
            with suppress(ApiError):
                self._prepare(group)
        waiting = [request for request in self._requests if request.ready and not request.result.done()]
        if waiting:
            leader = waiting[0]
            with suppress(ApiError):
                self._forward(next_batch(waiting, self._limits))
            self._take_arrivals()  # A request that came during the pass goes before the one that led it.
            if self._requests and self._requests[0] is leader:
                self._requests.rotate(-1)

    def _prepare(self, requests: list[Request]) -> None:
        slices = {request: request.next_slice() for request in requests}
        given = [(list(unread.values()), request.prompt_name) for request, unread in slices.items()]
        for request, items in zip(requests, self._call(requests, "prepare_each", given), strict=True):
            request.add_items(slices[request], items)

    def _forward(self, batch: list[ReadyInput]) -> None:
        owners = list({ready.request for ready in batch})
        try:
            rows: Rows = self._call(owners, "forward", [ready.item for ready in batch])
        except (ApiError, RunnerLostError):  # The inputs go back for another try.
            for ready in batch:
                ready.request.put_back(ready)
            raise
        for ready, row in zip(batch, rows, strict=True):
            if np.isfinite(row).all():
                ready.request.add_row(ready, row.tolist())
            else:
                ready.request.fail(EngineError(f"the model's result for input {ready.position} is not a number"))

    def _call(self, owners: list[Request], method: str, *arguments: object) -> Any:
        """Call the model for these requests. A failure fails a lone one, and has each of several try again alone."""
        self._pass_began = time.monotonic()
        try:
            return self._model.call(method, *arguments)
        except (ApiError, RunnerLostError) as error:
            for request in owners:
                request.runs_alone = True
            if len(owners) == 1:
                lost = EngineError(self._stopped or f"{error}, and the model is loading again", status=503)
                owners[0].fail(error if isinstance(error, ApiError) else lost)
            raise
        finally:
            self._pass_began = None
