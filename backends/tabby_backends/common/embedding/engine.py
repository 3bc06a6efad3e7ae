"""An `Engine` for any `EmbeddingModel`: a thread that owns the model, and batches the inputs of all requests.

If the model's process crashes, the thread loads it again. Only the request that caused the crash fails.
"""

import asyncio
import logging
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tabby_backends.common.embedding.batches import Entry, Request, next_batch
from tabby_backends.common.embedding.inputs import Input
from tabby_backends.common.embedding.model import Description, Rows
from tabby_core.api import ApiError, CountedList, Engine, EngineError, Job, Output, Progress
from tabby_core.runtime.threads import run_detached
from tabby_core.stepping import engine
from tabby_core.stepping.model_process import Loader, LocalModel, ModelProcess
from tabby_core.stepping.runner import RunnerLostError
from tabby_core.stepping.settings import SteppingSettings

logger = logging.getLogger(__name__)

# Text beyond this many characters for each token of the context is never looked at. Without a bound, a huge query of
# blanks would be tokenized whole for each of its documents.
MOST_CHARACTERS_PER_TOKEN = 256


class EmbeddingEngine(Engine):
    """Serves the model that `load(*arguments, progress)` makes. A backend makes it in `load`, which then blocks.

    `settings.task` says whether it embeds or ranks, and `settings.isolate` whether the model gets a process of its own.
    """

    def __init__(self, load: Loader, *arguments: object, settings: SteppingSettings, progress: Progress) -> None:
        self.tasks = frozenset({settings.task})
        self.forward_passes = 0
        host = ModelProcess if settings.isolate and sys.platform != "win32" else LocalModel
        self._load = partial(host, load, arguments, progress)
        self._changed = threading.Condition()  # guards `_arrived`, `_stopped` and `_refusal`
        self._arrived: list[Request] = []
        self._stopped = False
        self._refusal: str | None = None  # why no request is accepted now
        self._restarting: str | None = None
        self._requests: deque[Request] = deque()  # in the order of their turns; only the engine's thread uses it
        self._call_began = math.inf
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._live, args=(loaded,), name="tabby-embedding", daemon=True)
        self._thread.start()
        loaded.result()

    async def submit(self, job: Job, output: Output) -> None:
        raise ApiError("this model cannot generate text", param="model")

    async def embed(self, inputs: Sequence[list[int] | str]) -> list[Sequence[float]]:
        return await self.embed_with_prompt(inputs, "")

    async def embed_with_prompt(self, inputs: Sequence[list[int] | str], prompt_name: str) -> list[Sequence[float]]:
        rows = await self._run([(self._cut(one),) if isinstance(one, str) else one for one in inputs], prompt_name)
        shortened = (index for index, one in enumerate(inputs) if isinstance(one, str) and self._loses_text(one))
        return CountedList(rows, rows.prompt_tokens, {*(rows.truncated or ()), *shortened})

    async def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        query, is_query_cut = self._cut(query), self._loses_text(query)
        rows = await self._run([(query, self._cut(document)) for document in documents], "")
        shortened = (index for index, document in enumerate(documents) if is_query_cut or self._loses_text(document))
        return CountedList((row[0] for row in rows), rows.prompt_tokens, {*(rows.truncated or ()), *shortened})

    def fault(self) -> str | None:
        stuck = f"a forward pass has run for over {engine.STUCK_SECONDS:g} seconds" if self._is_stuck() else None
        return self._refusal or self._restarting or stuck

    async def close(self) -> None:
        self._stop("the model was unloaded")
        self._model.abort()
        await run_detached(self._thread.join)

    async def _run(self, inputs: list[Input], prompt_name: str) -> CountedList[list[float]]:
        if not inputs:
            return CountedList([], 0)
        request = Request(inputs, prompt_name)
        with self._changed:
            if self._refusal:
                raise EngineError(self._refusal, status=503)
            self._arrived.append(request)
            self._changed.notify()
        result = asyncio.wrap_future(request.result)
        try:
            while not (await asyncio.wait([result], timeout=engine.HEARTBEAT_SECONDS))[0]:
                if self._is_stuck():
                    self._model.abort()
            return result.result()
        finally:
            result.cancel()  # This reaches the request, whose remaining inputs are then dropped.

    def _cut(self, text: str) -> str:
        return text[: self._most_characters]

    def _loses_text(self, text: str) -> bool:
        return len(text) > self._most_characters

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._call_began > engine.STUCK_SECONDS

    def _stop(self, reason: str) -> None:
        with self._changed:
            self._stopped, self._refusal = True, reason
            self._changed.notify()

    def _live(self, loaded: Future[None]) -> None:
        try:
            self._start_model()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        restarts = 0
        while not self._stopped:
            started = time.monotonic()
            try:
                self._serve()
            except RunnerLostError as error:
                restarts = self._restart(error, 0 if time.monotonic() - started > engine.STABLE_SECONDS else restarts)
            except Exception as error:
                logger.exception("The engine has stopped")
                self._stop(f"the engine has stopped: {type(error).__name__}: {error}")
        self._model.close()
        self._fail_all()

    def _start_model(self) -> None:
        self._model = self._load()
        self.process_id = getattr(self._model, "pid", None)
        described: Description = self._model.call("describe")
        self._limits, self.max_batch_size = described.limits, described.limits.inputs
        self.device, self.context_length = described.device, described.context_length
        self.prompt_names = described.prompt_names
        self._most_characters = described.context_length * MOST_CHARACTERS_PER_TOKEN

    def _restart(self, cause: RunnerLostError, restarts: int) -> int:
        """Load the model until that works or the engine is stopped. Return how many tries there have been in a row."""
        self._restarting = f"{cause}, and the model is loading again"
        if not self._stopped:
            logger.error("The model is loaded again, because %s", cause)
        while self._restarting:
            delay = engine.RESTART_DELAYS[min(restarts, len(engine.RESTART_DELAYS) - 1)]
            with self._changed:
                if self._changed.wait_for(lambda: self._stopped, delay):
                    break
            restarts, refusal = restarts + 1, None
            try:
                self._start_model()
                self._restarting = None
            except Exception as error:
                logger.error("The model could not be loaded again, and will be tried later: %s", error)
                refusal = f"the model could not be loaded again: {error}"
            with self._changed:
                self._refusal = self._refusal if self._stopped else refusal
            if refusal:
                self._fail_all()
        return restarts

    def _fail_all(self) -> None:
        self._take_arrivals()
        while self._requests:
            self._requests.pop().fail(EngineError(str(self._refusal), status=503))

    def _take_arrivals(self) -> None:
        with self._changed:
            arrived, self._arrived = self._arrived, []
        self._requests = deque(request for request in (*self._requests, *arrived) if not request.result.done())

    def _serve(self) -> None:
        while not self._stopped:
            self._take_arrivals()
            if self._requests:
                self._step()
                continue
            with self._changed:
                self._changed.wait_for(lambda: self._arrived or self._stopped, engine.HEARTBEAT_SECONDS)
            self._model.call("describe")  # This finds a crash that happened while idle, before a request is blamed.

    def _step(self) -> None:
        """Tokenize where a request has nothing ready, and run one pass."""
        for request in self._requests:
            if not request.ready:
                with suppress(ApiError):
                    unread = request.next_slice()
                    items = self._call([request], "prepare", list(unread.values()), request.prompt_name)
                    request.add_items(unread, items)
        waiting = [request for request in self._requests if request.ready and not request.result.done()]
        if waiting:
            with suppress(ApiError):
                self._forward(next_batch(waiting, self._limits))
            self._take_arrivals()  # A request that came during the pass goes before its leader's next turn.
            if self._requests and self._requests[0] is waiting[0]:
                self._requests.rotate(-1)

    def _forward(self, batch: list[Entry]) -> None:
        owners = list({entry.request for entry in batch})
        try:
            rows: Rows = self._call(owners, "forward", [entry.item for entry in batch])
        except (ApiError, RunnerLostError):
            for entry in batch:
                entry.request.put_back(entry)
            raise
        self.forward_passes += 1
        for entry, row in zip(batch, rows, strict=True):
            if np.isfinite(row).all():
                entry.request.add_row(entry, row.tolist())
            else:
                entry.request.fail(EngineError(f"the model's result for input {entry.position} is not a number"))

    def _call(self, owners: list[Request], method: str, *arguments: object) -> Any:
        """Call the model for these requests. If that fails, one request fails too, and several are tried one by one."""
        self._call_began = time.monotonic()
        try:
            return self._model.call(method, *arguments)
        except (ApiError, RunnerLostError) as error:
            for request in owners:
                request.runs_alone = True
            if len(owners) == 1:
                lost = self._refusal or f"{error}, and the model is loading again"
                owners[0].fail(error if isinstance(error, ApiError) else EngineError(lost, status=503))
            raise
        finally:
            self._call_began = math.inf
