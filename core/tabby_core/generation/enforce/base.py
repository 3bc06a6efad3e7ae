"""The interface that every way of enforcing a reply's requirements has."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

from tabby_core.api import Engine, Job, Output

Submit = Callable[[Output], Awaitable[None]]


class Enforcer(ABC):
    """Holds the replies of one request to its requirements. `choose_enforcer` makes it, on a worker thread."""

    opening: str = ""  # text that is added to the prompt, and counts as the start of the reply
    stem: str = ""  # text that is taken off the prompt, and that the output repeats before the reply
    stop_after_call: bool = False  # the engine will not stop by itself after its one forced call

    @abstractmethod
    def bind(self, job: Job) -> Submit:
        """Prepare one sequence, which may block, and return the function that submits it on the event loop."""


class Unenforced(Enforcer):
    """Gives the job to the engine as it is."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def bind(self, job: Job) -> Submit:
        return partial(self._engine.submit, job)
