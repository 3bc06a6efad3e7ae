"""The channel from an engine, on any thread, to the request that waits on the event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from tabby_core.api.errors import ApiError
from tabby_core.api.events import TokenLogprob

MAX_BACKLOG = 256  # with this many unread items, `Output.room` waits


class IdLogprob(Struct):
    """The log probability of a chosen token, and those of the likeliest tokens in its place, by id."""

    token_id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()


class Chunk(Struct):
    """New output, without the stop token. An empty chunk shows that a long prefill is still alive."""

    token_ids: Sequence[int] = ()
    text: str | None = None  # if given, the ids are counted and not decoded
    logprobs: Sequence[IdLogprob | TokenLogprob] = ()


class Done(Struct, frozen=True):
    """The end of a job. Counts that are None are taken from the ids."""

    reason: Literal["stop", "length"]
    cached_tokens: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    stop_token: str = ""  # the text of the token that ended the job, if the engine gives it; only `RawOutput` shows it


class Output:
    """The queue of one job's output. The core makes it and reads it on the event loop."""

    def __init__(self) -> None:
        self.cancelled = False  # nobody listens any more: stop the job and free its memory
        # An engine sets these counts as soon as it knows them, because a job that the core stops early gets no `Done`.
        self.prompt_tokens: int | None = None
        self.cached_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0  # of speculative decoding
        self.on_cancel: Callable[[], object] | None = None  # called on the event loop
        self.last_put = time.monotonic()  # when the engine last put an item, or was last allowed to
        self._has_ended = False
        self._items: deque[Chunk | Done | ApiError] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._reader: asyncio.Future[None] | None = None  # what `take` waits on
        self._writer: asyncio.Future[None] | None = None  # what `room` waits on

    @property
    def awaits_engine(self) -> bool:
        """Whether the engine owes more output. It does not after the job's end, or while it waits in `room`."""
        return not (self._has_ended or self.cancelled or self._writer)

    def put(self, item: Chunk | Done | ApiError) -> None:
        """Add a chunk, or at last `Done` or an `ApiError`. The engine may call this on any thread."""
        if self.cancelled:
            return
        self.last_put = time.monotonic()
        if type(item) is not Chunk:
            self._has_ended = True
        self._items.append(item)
        reader = self._reader
        if reader is None:
            return
        if threading.get_ident() == self._loop_thread:
            _wake(reader)
        else:
            self._loop.call_soon_threadsafe(_wake, reader)

    async def room(self) -> None:
        """Wait while the client is far behind. For engines on the event loop, whose output may have no bound."""
        if len(self._items) >= MAX_BACKLOG and not self.cancelled:
            self._writer = self._loop.create_future()
            await self._writer

    async def take(self) -> list[Chunk | Done | ApiError]:
        """Wait for output, and take all that has come. After `cancel`, that is one `ApiError`."""
        items = self._items
        while self.cancelled or not items:
            if self.cancelled:
                return [ApiError("the generation was closed before it was read to its end", status=500, code="closed")]
            self._reader = reader = self._loop.create_future()
            if not items:  # another thread may have put one before it could see the future
                await reader
            self._reader = None
        taken = [items.popleft() for _ in range(len(items))]
        if self._writer is not None:
            _wake(self._writer)
            self._writer = None
            self.last_put = time.monotonic()
        return taken

    def cancel(self) -> None:
        if self.cancelled:
            return
        self.cancelled = True
        self._items.clear()
        for waiter in filter(None, (self._reader, self._writer)):
            _wake(waiter)
        if self.on_cancel is not None:
            self.on_cancel()
            self.on_cancel = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
