"""The library keeps scratch buffers for the whole process, so the models in it take turns, a step at a time."""

import threading


class FairLock:
    """A lock that a thread cannot take twice in a row while another is next in line."""

    def __init__(self) -> None:
        self._next = threading.Lock()
        self._current = threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._current.acquire()

    def __exit__(self, *_: object) -> None:
        self._current.release()

    def yield_to_waiter(self) -> None:
        """In the middle of a long turn, let whoever waits have one."""
        self.__exit__()
        self.__enter__()


LIBRARY_LOCK = FairLock()
