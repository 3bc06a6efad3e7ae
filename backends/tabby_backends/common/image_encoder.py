"""Encodes images a slice of time at a time, so that a model's other streams get passes in between.

A library encodes an image in one call, which takes seconds on a CPU. So that call runs on a thread of its own, which
stops between layers. Only one of the two threads runs at any moment, because each would use all the cores.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import LRUCache

from tabby_core.api import Media

SLICE_SECONDS = 0.1

T = TypeVar("T")


class ImageEncoder(Generic[T]):
    """Runs `encode`, which calls `pause` often, and keeps its latest results. The runner's thread calls it."""

    def __init__(self, encode: Callable[[Media], T], size_of: Callable[[T], int], most_bytes: int) -> None:
        self._encode = encode
        self._results: LRUCache[bytes, T] = LRUCache(most_bytes, size_of)
        self._digest = b""  # of the image that was begun last
        self._result: Future[T] | None = None  # for that image, until it is taken
        # The threads pass control with these: the runner's releases the first, and the encoding thread the second.
        self._may_encode, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._deadline = 0.0

    def work_on(self, media: Media) -> bool:
        """Encode for one slice, and return whether `result` would now answer at once."""
        if media.digest in self._results:
            return True
        is_begun = self._result is not None and self._digest == media.digest
        if not is_begun and not self._is_busy:  # An encoding cannot be abandoned, so a half-done image goes first.
            self._digest = media.digest
            self._result = Future()
            self._thread = threading.Thread(target=self._run, args=(media, self._result), daemon=True)
            self._thread.start()
        self._run_slice()
        return self._digest == media.digest and not self._is_busy

    def result(self, media: Media) -> T:
        """Finish the image, and return what `encode` returned or raise what it raised."""
        while not self.work_on(media):
            pass
        if self._result is None or self._is_busy or self._digest != media.digest:
            return self._results[media.digest]
        # Only the future has an error, or a result that was too large to keep.
        result, self._result = self._result, None
        return result.result()

    def pause(self) -> None:
        """Hand back to the runner's thread if the slice is over. On that thread, this does nothing."""
        if threading.current_thread() is self._thread and time.monotonic() >= self._deadline:
            self._has_paused.release()
            self._may_encode.acquire()

    def close(self) -> None:
        """Finish an image that was begun, because its thread is inside the model that is about to be freed."""
        while self._is_busy:
            self._run_slice()

    @property
    def _is_busy(self) -> bool:
        return self._result is not None and not self._result.done()

    def _run_slice(self) -> None:
        if self._is_busy:
            self._deadline = time.monotonic() + SLICE_SECONDS
            self._may_encode.release()
            self._has_paused.acquire()

    def _run(self, media: Media, result: Future[T]) -> None:
        """Run on the encoding thread: wait for the first slice, encode, and hand back to the runner's thread."""
        self._may_encode.acquire()
        try:
            encoded = self._encode(media)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._results[media.digest] = encoded
            result.set_result(encoded)
        except Exception as error:
            result.set_exception(error)
        finally:
            self._has_paused.release()
