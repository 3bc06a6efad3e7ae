"""The lock that lets only one thread use ExLlamaV3 at a time.

With `isolate: false`, several models may share a process. The library shares its scratch buffers among them, so a model
holds the lock for each step, and for the load of each layer.
"""

import threading


class FairLock:
    """A lock that a thread cannot take twice in a row while another waits."""

    def __init__(self) -> None:
        self._next = threading.Lock()
        self._current = threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._current.acquire()

    def __exit__(self, *_: object) -> None:
        self._current.release()

    def yield_to_waiter(self) -> None:
        self.__exit__()
        self.__enter__()


LIBRARY_LOCK = FairLock()
