"""Describes the models that are on this machine, in the stores and in the hub's cache, without loading any."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from tabby_core.api import SetupError, Task
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.files.hub_cache import Snapshot, cached_snapshots
from tabby_core.models.plan import ModelPlan, finder_for, plan_model
from tabby_core.models.spec import ModelSpec
from tabby_core.models.stores.finder import one_line
from tabby_core.models.stores.found import Store


class StoredModel(Struct, frozen=True, kw_only=True):
    """One model on disk. What could not be found out is None."""

    name: str  # what to give as MODEL
    source: Store | Literal["hub"]
    path: str
    size: int = 0  # in bytes: of the weights that its backend loads, or else of all its files
    backend: str | None = None
    task: Task | None = None
    tool_format: str | None = None
    context_length: int | None = None  # the length that it was trained for
    error: str | None = None  # why it cannot be served as it is


class Inventory:
    """Finds the models on disk. It blocks, and needs no network. A model that cannot be read gets an `error`."""

    def __init__(self, config: Configuration) -> None:
        self._config = config

    def __iter__(self) -> Iterator[StoredModel]:
        """Yield the models of the stores, and then the downloads. A download that is no model is left out."""
        for model in finder_for(self._config.model({}), self._config.plugins).everywhere(self._config.model_dir):
            row = StoredModel(name=model.name, source=model.store, path=str(model.path), error=model.error)
            yield row if row.error else self._describe(row)
        for name, snapshot in cached_snapshots().items():
            for row in self._in_snapshot(name, snapshot):
                # A partial file may be of any variant, so a variant (NAME:VARIANT) without an error counts as whole.
                is_intact_variant = row.name != name and not row.error
                if snapshot.unfinished_downloads() and not is_intact_variant:
                    yield structs.replace(row, error="its download is unfinished; the same pull command continues it")
                elif row.backend or row.error:
                    yield row

    def _in_snapshot(self, name: str, snapshot: Snapshot) -> list[StoredModel]:
        """Return the download's model, or each of its variants if the backend chooses among its files."""
        row = StoredModel(name=name, source="hub", path=str(snapshot.folder.absolute()))
        try:
            plan = self._plan(row)
            variants = plan.backend.variants(plan.source) if plan.backend else {}
        except Exception as error:  # whatever is wrong with one folder, the others are still listed
            return [structs.replace(row, error=one_line(error))]
        if not variants:
            return [self._describe(row)]
        return [
            self._describe(structs.replace(row, name=f"{name}:{variant}", path=str(Path(row.path, file))))
            for variant, file in variants.items()
        ]

    def _plan(self, row: StoredModel) -> ModelPlan:
        return plan_model(self._config.model({"model_name": Entry(row.path, row.name)}), self._config)

    def _describe(self, row: StoredModel) -> StoredModel:
        """Add what the model's files say. If no backend can load them, the row stays as it is."""
        try:
            plan = self._plan(row)
            if not (backend := plan.backend):
                return row
            folder = plan.source.folder
            weights = backend.weights(plan.source)
            missing = [file for file in weights if not (folder / file).is_file()]
            size = sum((folder / file).stat().st_size for file in weights or plan.source.files if file not in missing)
            row = structs.replace(row, size=size, backend=backend.name, task=plan.task, error=backend.unavailable())
            if missing:
                raise SetupError(f"{missing[0]} is missing")
            spec = ModelSpec.read(plan, self._config, may_download=False)
        except Exception as error:
            return structs.replace(row, error=row.error or one_line(error))
        detected = spec.chat.style.detected if plan.task == "generate" else None
        tool_format = detected.name if detected else None
        return structs.replace(row, tool_format=tool_format, context_length=spec.facts.context_length)
