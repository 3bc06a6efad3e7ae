"""The handle through which requests keep a model loaded while they use it."""

import asyncio
import time
from dataclasses import dataclass, field

from tabby_core.config.layers import ModelEntry
from tabby_core.models.model import Model
from tabby_core.models.plan import ModelPlan
from tabby_core.models.spec import Choices


@dataclass(frozen=True)
class Recipe:
    """What to load a model from. It refers to no weights, so it can outlive the model."""

    name: str
    entry: ModelEntry
    choices: Choices = field(default_factory=Choices)
    plan: ModelPlan | None = None  # that of an earlier load, so that files which have changed since do not count
    replaces: frozenset[str] = frozenset()  # the names of further models that leave when this one comes


class ModelHandle:
    """A model's state and count of users, from its load's start to its unload's end. It is used on the event loop."""

    ready: asyncio.Task[None]

    def __init__(self, recipe: Recipe) -> None:
        self.name = recipe.name
        self.entry = recipe.entry
        self.replaces = {recipe.name, *recipe.replaces}  # the names of the models that leave when this one comes
        self.model: Model | None = None
        self.admitted = False  # it counts towards max_loaded_models
        self.is_for_a_request = False  # a request began the load, and would only begin the same one after a failure
        self.returning: list[ModelHandle] = []  # after a failed load, the models that were unloaded for it
        self.last_used = time.monotonic()
        self.users = 0
        self.unused = asyncio.Event()
        self.unused.set()
        self.probe: asyncio.Task[None] | None = None  # asks a stalled engine whether it is back

    def acquire(self) -> None:
        self.users += 1
        self.unused.clear()

    def release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self.unused.set()

    async def loaded(self) -> Model:
        """Wait for the model. Acquire the handle first. A waiter that is cancelled does not stop the load."""
        if self.model is None:
            await asyncio.shield(self.ready)
        assert self.model
        return self.model

    def recipe(self) -> Recipe:
        """Return what would load this model again, exactly as it is now."""
        assert self.model
        return Recipe(self.name, self.entry, self.model.spec.choices, self.model.spec.plan)
