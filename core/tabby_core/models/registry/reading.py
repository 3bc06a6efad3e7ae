"""Reads a `ModelSpec` from its small files, and remembers what they say of the models that are not in memory."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from msgspec import structs

from tabby_core.api import ModelInfo, SetupError
from tabby_core.config.layers import Configuration
from tabby_core.models.description import describe_loaded, describe_unloaded
from tabby_core.models.model import Model
from tabby_core.models.plan import plan_model
from tabby_core.models.registry.handle import Recipe
from tabby_core.models.spec import Choices, ModelSpec
from tabby_core.runtime.threads import run_detached

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Description(NamedTuple):
    """What a model's files said, and the recipe for which they were read."""

    recipe: Recipe
    info: ModelInfo
    is_guess: bool


class ModelReader:
    """Reads models without loading their weights. It is used on the event loop."""

    def __init__(self, config: Configuration) -> None:
        self._config = config
        self._descriptions: dict[str, _Description] = {}

    async def ready_to_load(self, recipe: Recipe) -> ModelSpec:
        """Return the spec once all its files are on disk, and every mistake that shows without a load is ruled out."""

        def read() -> ModelSpec:
            spec = self._read(recipe, may_download=True)
            spec.fetch(self._config.plugins)
            return spec

        return await attempt(recipe.name, read)

    async def describe(self, recipe: Recipe) -> ModelInfo:
        known = self._descriptions.get(recipe.name)
        if known and known.recipe == recipe and (not known.is_guess or self._awaits_weights(known.info)):
            return known.info
        info = await attempt(recipe.name, lambda: describe_unloaded(self._read(recipe, may_download=False)))
        self._descriptions[recipe.name] = _Description(recipe, info, is_guess=self._awaits_weights(info))
        return info

    def is_guessed(self, name: str) -> bool:
        """Return whether a model's last description is a guess, as its facts are in weights that are not downloaded."""
        return name in self._descriptions and self._descriptions[name].is_guess

    def remember(self, model: Model, recipe: Recipe) -> None:
        """Keep the description of a model that is about to leave memory, since its engine knows more than its files."""
        info = describe_loaded(model)
        resting = structs.replace(info, loaded=False, running=0, waiting=0, cache_use=None, process_id=None)
        self._descriptions[model.name] = _Description(recipe, resting, is_guess=False)

    def forget(self, name: str) -> None:
        self._descriptions.pop(name, None)

    def _awaits_weights(self, info: ModelInfo) -> bool:
        if not (info.backend and self._config.plugins.backends[info.backend].facts_need_weights):
            return False
        return not all((info.folder / file).exists() for file in info.weight_files)

    def _read(self, recipe: Recipe, *, may_download: bool) -> ModelSpec:
        plan = recipe.plan or plan_model(recipe.entry, self._config, may_download=may_download)
        spec = replace(ModelSpec.read(plan, self._config, may_download=may_download), choices=recipe.choices)
        try:
            return replace(spec, chat=spec.templates.chat(spec.template_name))
        except SetupError as error:
            logger.warning("%s goes back to the template in its config: %s", plan.name, error)
            return replace(spec, choices=Choices(preset=recipe.choices.preset))


async def attempt(name: str, step: Callable[[], T], *, holds_weights: bool = False) -> T:
    """Run one step of a load on a thread of its own, and turn any failure into a `SetupError` of one line."""

    def run() -> T:
        try:
            return step()
        except Exception as error:
            message = str(error) if isinstance(error, SetupError) else f"{name}: {type(error).__name__}: {error}"
        # Garbage is collected after the `except` block. Inside it, the traceback still refers to the loaded weights.
        if holds_weights:
            gc.collect()
        raise SetupError(" ".join(message.split()))

    return await run_detached(run)
