"""Describes the models that are on this machine, in `model_dir` and in the hub's cache, without loading any."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from tabby_core.api import SetupError, Task
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.files.hub_cache import cached_snapshots
from tabby_core.models.files.locate import names_in
from tabby_core.models.plan import ModelPlan, plan_model
from tabby_core.models.spec import ModelSpec
from tabby_core.plugins.loading import Plugins


class StoredModel(Struct, frozen=True, kw_only=True):
    """One model on disk. What could not be found out is None."""

    name: str  # what to give as MODEL
    source: Literal["model_dir", "hub"]
    path: str
    size: int = 0  # in bytes: of the weights that its backend loads, or else of all its files
    backend: str | None = None
    task: Task | None = None
    tool_format: str | None = None
    context_length: int | None = None  # the length that it was trained for
    error: str | None = None  # why it cannot be served as it is


class Inventory:
    """Finds the models on disk. It blocks, and needs no network. A model that cannot be read gets an `error`."""

    def __init__(self, config: Configuration, plugins: Plugins) -> None:
        self._config = config
        self._plugins = plugins

    def __iter__(self) -> Iterator[StoredModel]:
        model_dir = self._config.model_dir.absolute()
        for name in names_in(model_dir):
            yield from self._describe(StoredModel(name=name, source="model_dir", path=str(model_dir / name)))
        for name, snapshot in cached_snapshots().items():
            rows = list(self._describe(StoredModel(name=name, source="hub", path=str(snapshot.folder.absolute()))))
            for row in rows:
                is_unfinished = snapshot.unfinished_downloads() and (row.error or row.name == name)
                advice = "its download is unfinished; the same pull command continues it"
                yield structs.replace(row, error=advice) if is_unfinished else row

    def _describe(self, row: StoredModel, *, split: bool = True) -> Iterator[StoredModel]:
        """Yield the model, or each of its variants if its folder holds files that the backend chooses among."""
        try:
            entry = self._config.model({"model_name": Entry(row.path, row.name)})
            plan = plan_model(entry, self._config, self._plugins)
            variants = plan.backend.variants(plan.source) if plan.backend and split and Path(row.path).is_dir() else {}
            if not variants or (len(variants) == 1 and row.source == "model_dir"):
                yield self._read(row, plan)
                return
        except Exception as error:  # whatever is wrong with one folder, the others are still listed
            yield _failed(row, error)
            return
        for variant, file in variants.items():
            name = f"{row.name}:{variant}" if row.source == "hub" else f"{row.name}/{file}"
            yield from self._describe(structs.replace(row, name=name, path=str(Path(row.path, file))), split=False)

    def _read(self, row: StoredModel, plan: ModelPlan) -> StoredModel:
        folder, backend = plan.source.folder, plan.backend
        weights = backend.weights(plan.source) if backend else []
        missing = [file for file in weights if not (folder / file).is_file()]
        size = sum((folder / file).stat().st_size for file in weights or plan.source.files if file not in missing)
        row = structs.replace(row, size=size, backend=backend.name if backend else None, task=plan.task)
        try:
            if missing:
                raise SetupError(f"{missing[0]} is missing")
            spec = ModelSpec.read(plan, self._config, self._plugins, may_download=False)
        except Exception as error:
            return _failed(row, error)
        detected = spec.chat.style.detected if plan.task == "generate" else None
        return structs.replace(
            row,
            tool_format=detected.name if detected else None,
            context_length=spec.facts.context_length,
            error=backend.unavailable() if backend else "it has no weights that a backend can load",
        )


def _failed(row: StoredModel, error: Exception) -> StoredModel:
    reason = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
    return structs.replace(row, error=" ".join(reason.split()))
