"""The life of an engine whose model belongs to one thread: it loads, serves, loads again after a crash, and closes."""

import asyncio
import logging
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from tabby_core.api import ApiError, Attachment, ContextOverflowError, Engine, EngineError, Job
from tabby_core.runtime.threads import run_detached
from tabby_core.stepping.runner import RunnerLostError

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
STUCK_SECONDS = 300.0
RESTART_DELAYS = (0, 1, 2, 4, 8, 15, 30, 60)  # the seconds before each restart in a row; the last repeats
STABLE_SECONDS = 60  # after a model has lasted this long, the delays begin again

WorkT = TypeVar("WorkT")


def checked_prompt(job: Job, vocab_size: int, context: int) -> list[int]:
    """Return the prompt's ids. Raise `ApiError` if they would make a forward pass fail, and with it other jobs."""
    if isinstance(job.prompt, str):
        raise EngineError("this model has no tokenizer, and its backend takes only token ids")
    if not job.prompt:
        raise ApiError("the prompt is empty", param="prompt")
    if len(job.prompt) >= context:
        raise ContextOverflowError(len(job.prompt), context)
    if not 0 <= min(job.prompt) <= max(job.prompt) < vocab_size:
        raise ApiError(f"the prompt has a token id outside the model's 0 to {vocab_size - 1}", param="prompt")
    return job.prompt


class ThreadedEngine(Engine, Generic[WorkT]):
    """An engine that passes work to its thread through an inbox. The abstract methods run on that thread."""

    _seconds_before_abort = 1  # how long `close` waits for a pass

    def __init__(self, thread_name: str) -> None:
        """Block while the model loads on the engine's own thread."""
        self._inbox: SimpleQueue[WorkT | None] = SimpleQueue()  # None only wakes the thread
        self._images: SimpleQueue[tuple[Attachment, Future[list[int]]]] = SimpleQueue()  # these wait for their ids
        self._inbox_lock = threading.Lock()  # no work enters the inbox once the engine refuses work
        self._stopped: str | None = None  # why the engine has stopped for good
        self._has_stopped = threading.Event()
        self._restarting: str | None = None  # why there is no model just now
        self._refusing: str | None = None  # why new work is refused; during the first try to load again, it waits
        self._pass_began: float | None = None  # set while the model works, so that a hang can be noticed
        # It loads on the thread that runs it, as OpenMP gives each thread a team of workers, and two slow each other.
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._live, args=(loaded,), name=thread_name, daemon=True)
        self._thread.start()
        loaded.result()

    @abstractmethod
    def _load_model(self) -> None: ...

    @abstractmethod
    def _serve(self) -> None:
        """Work until `_stopped` is set. Raise `RunnerLostError` to have the model loaded again."""

    @abstractmethod
    def _close_model(self) -> None: ...

    def _fail_waiting(self, reason: str) -> None:
        """Fail the images that wait. A subclass adds all its work that has not begun, including that in the inbox."""
        while not self._images.empty():
            _, ids = self._images.get()
            ids.set_exception(EngineError(reason, status=503))

    def _fail_running(self, reason: str) -> None:
        """Fail the work that cannot outlive the model. This follows every `_serve`."""

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Return the token ids that stand for an image. This waits until `_serve` calls `_answer_for_images`."""
        if not self.media_types:
            return super().media_ids(attachment)
        ids: Future[list[int]] = Future()
        with self._accepting():
            self._images.put((attachment, ids))
            self._inbox.put(None)
        return ids.result()

    def _answer_for_images(self, ids_of: Callable[[Attachment], list[int]]) -> None:
        while not self._images.empty():
            attachment, ids = self._images.get()
            try:
                ids.set_result(ids_of(attachment))
            except RunnerLostError as error:
                ids.set_exception(EngineError(f"{error} while it read an image", status=503))
                raise
            except Exception as error:
                ids.set_exception(error)

    def fault(self) -> str | None:
        stuck = f"a forward pass has run for over {STUCK_SECONDS:g} seconds" if self._is_stuck() else None
        return self._stopped or self._restarting or stuck

    async def close(self) -> None:
        """Stop the thread, and abort a pass that keeps it waiting. Saving the cache at the end is not aborted."""
        self._stop("the model was unloaded")
        abort = asyncio.get_running_loop().call_later(self._seconds_before_abort, self._abort_pass)
        try:
            await run_detached(self._thread.join)
        finally:
            abort.cancel()

    def _abort_pass(self) -> None:
        if self._pass_began is not None:
            self.recover()

    def _is_stuck(self) -> bool:
        return (began := self._pass_began) is not None and time.monotonic() - began > STUCK_SECONDS

    @contextmanager
    def _accepting(self) -> Iterator[None]:
        """Raise a 503, or else make sure that the thread sees the work that the block queues."""
        with self._inbox_lock:
            if reason := self._stopped or self._refusing:
                raise EngineError(reason, status=503)
            yield

    def _arrivals(self, *, wait: bool = False) -> list[WorkT]:
        """Empty the inbox. With `wait`, wait up to a heartbeat for something to arrive."""
        arrived = []
        if wait:
            with suppress(Empty):
                arrived.append(self._inbox.get(timeout=HEARTBEAT_SECONDS))
        while not self._inbox.empty():
            arrived.append(self._inbox.get())
        return [work for work in arrived if work is not None]

    def _stop(self, reason: str) -> None:
        with self._inbox_lock:
            self._stopped = self._stopped or reason
            self._has_stopped.set()
            self._inbox.put(None)

    def _live(self, loaded: Future[None]) -> None:
        try:
            self._load_model()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        restarts = 0
        while self._stopped is None:
            started = time.monotonic()
            self._serve_until_lost_or_stopped()
            if time.monotonic() - started > STABLE_SECONDS:
                restarts = 0
            restarts = self._restart(restarts)
        self._close_model()
        self._fail_waiting(self._stopped)

    def _serve_until_lost_or_stopped(self) -> None:
        try:
            self._serve()
        except RunnerLostError as error:
            self._restarting = f"{error}, and the model is loading again"
            if self._stopped is None:
                logger.error("The model is loaded again, because %s", error)
        except Exception as error:
            logger.exception("The engine has stopped")
            self._stop(f"the engine has stopped: {type(error).__name__}: {error}")
        self._pass_began = None
        self._fail_running(self._stopped or str(self._restarting))

    def _restart(self, restarts: int) -> int:
        """Load the model until that works or the engine is stopped. Return `restarts` plus the tries that it made."""
        while not self._has_stopped.wait(RESTART_DELAYS[min(restarts, len(RESTART_DELAYS) - 1)]):
            restarts += 1
            try:
                self._close_model()
                self._load_model()
            except Exception as error:
                logger.error("The model could not be loaded again, and will be tried later: %s", error)
                with self._inbox_lock:
                    self._restarting = self._refusing = f"the model could not be loaded again: {error}"
                self._fail_waiting(self._refusing)
            else:
                self._restarting = self._refusing = None
                break
        return restarts
