"""Brings the running models into line with a config that was read again.

`find_changes` checks the new entries and changes nothing, so a mistake in any of them can still refuse the whole file.
`apply_changes` then renames, swaps, reloads and loads. Running requests always finish on the model on which they began.
"""

import asyncio
import logging
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import structs

from tabby_core.api import SetupError
from tabby_core.config.entries import Entries, field_types
from tabby_core.config.layers import Configuration, ModelEntry, Pool
from tabby_core.config.settings import LoadingSettings
from tabby_core.config.sources import FOLDER_FILE
from tabby_core.models.plan import ModelPlan, plan_model
from tabby_core.models.registry.catalog import ModelCatalog
from tabby_core.models.registry.handle import Recipe
from tabby_core.models.registry.loaded_models import LoadedModels
from tabby_core.models.registry.routing import ModelRouter
from tabby_core.models.spec import ModelSpec

logger = logging.getLogger(__name__)

# These keys say how a model is reached and when it loads, so a loaded model need not be reloaded for them.
_KEYS_WITHOUT_RELOAD = {"alias", "load_on_start", *field_types(LoadingSettings)}


@dataclass
class ModelChanges:
    """How a new config's models differ from those in force. The lists hold the models' own names."""

    catalog: ModelCatalog
    renamed: dict[str, str] = field(default_factory=dict)  # the new name of each loaded model that only has a new name
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    enabled: list[str] = field(default_factory=list)  # these are new, or `load_on_start` was turned on for them


def find_changes(
    config: Configuration, old: ModelCatalog, running: dict[str, tuple[ModelEntry, ModelPlan]]
) -> ModelChanges:
    """Compare a new config with the old catalog and with the models that are `running`. This blocks."""
    catalog = ModelCatalog(config)
    had_main_model = any(entry.pool is Pool.MAIN for entry in old.entries.values())
    if had_main_model and not config.models():
        raise SetupError("it names no model any more; to unload the last one, use /v1/model/unload")
    stale = {name for name, (entry, plan) in running.items() if _is_stale(entry, plan, config)}
    renamed = _find_renames(old, catalog, up_to_date=running.keys() - stale, running=running.keys())
    former = _with_new_names(old.entries, renamed)
    changes = ModelChanges(catalog, renamed, removed=[name for name in former if name not in catalog.entries])
    for name, entry in catalog.entries.items():
        before = former.get(name)
        is_changed = before is not None and (_load_values(before) != _load_values(entry) or name in stale)
        if is_changed:
            changes.changed.append(name)
        # TabbyAPI's embedding model may have failed at start-up, and its new keys may be the cure.
        is_retried = entry.pool is Pool.EMBEDDING and is_changed
        if before is None or is_retried or (entry.settings.load_on_start and not before.settings.load_on_start):
            changes.enabled.append(name)
        if before is None or is_changed:
            ModelSpec.read(plan_model(entry, config), config, may_download=False)  # raises for a mistake
    return changes


async def apply_changes(changes: ModelChanges, router: ModelRouter, models: LoadedModels) -> None:
    """Make the changes one after another, since each model takes the memory that it finds free."""
    catalog = changes.catalog
    entries = dict(catalog.entries)
    former = _with_new_names(router.catalog.entries, changes.renamed)
    # A request for a removed model's name must get a 404, and not another model.
    router.former_aliases |= {alias: name for alias, name in router.catalog.aliases.items() if name in changes.removed}
    router.catalog = catalog
    _rename(changes.renamed, entries, models)
    _update_unloaded(changes, entries, models)
    to_load = [name for name in changes.enabled if name not in models.handles and entries[name].settings.load_on_start]
    # A new model takes the place of removed ones in one swap, so that they stay if it fails to load.
    for pool in Pool:
        leaving = {name: former[name] for name in changes.removed if former[name].pool is pool}
        successor = next((name for name in to_load if entries[name].pool is pool), None)
        some_are_in_memory = any(name in models.handles for name in leaving)
        if successor and some_are_in_memory and models.has_room_for(entries[successor], leaving):
            to_load.remove(successor)
            if not await _swap(successor, leaving, catalog, models):
                continue  # the new model failed to load, so the old ones stay
        for name in leaving:
            await _unload(name, models)
    models.enforce_max_loaded_models()
    for name in changes.changed:
        if name in models.handles:
            await _reload(name, former[name], catalog, models)
    for name in to_load:
        if name not in models.handles and models.has_room_for(entries[name]):
            with suppress(SetupError):  # it is logged, and a request for the model tries again
                await models.load(Recipe(name, entries[name]))


def _find_renames(old: ModelCatalog, new: ModelCatalog, up_to_date: Set[str], running: Set[str]) -> dict[str, str]:
    """Map each `up_to_date` loaded model to the new entry that has the same keys under another name, if any does."""

    def same_keys(name: str, new_name: str) -> bool:
        before, after = old.entries[name], new.entries.get(new_name)
        return after is not None and before.pool is Pool.MAIN and _load_values(before) == _load_values(after)

    unchanged = {name for name in old.entries if same_keys(name, name)}
    renamed: dict[str, str] = {}
    for name in old.entries:
        if name not in up_to_date or name in unchanged:
            continue
        free_names = (other for other in new.entries if other not in unchanged and other not in renamed.values())
        if twin := next((other for other in free_names if same_keys(name, other)), None):
            renamed[name] = twin
    # A name that another loaded model keeps is not free. Dropping one pair may keep a further name in use.
    while blocked := [name for name, twin in renamed.items() if twin in running and twin not in renamed]:
        del renamed[blocked[0]]
    return renamed


def _with_new_names(entries: dict[str, ModelEntry], renamed: dict[str, str]) -> dict[str, ModelEntry]:
    kept = {name: entry for name, entry in entries.items() if name not in renamed}
    return kept | {new_name: entries[name] for name, new_name in renamed.items()}


def _rename(renamed: dict[str, str], entries: dict[str, ModelEntry], models: LoadedModels) -> None:
    """Give models their new names all at once, since two may exchange theirs. They keep what an admin has set."""
    handles = {name: models.handles.pop(name) for name in renamed}
    for name in {*renamed, *renamed.values()}:
        models.on_demand.pop(name, None)
        models.ever_loaded.discard(name)
    for name, handle in handles.items():
        new_name = renamed[name]
        assert handle.model
        # `below` has the config's keys, with the new name. `above` has those of flags and an admin, which stay.
        handle.entry = structs.replace(handle.entry, below=entries[new_name].below)
        handle.name = new_name
        handle.model.spec = replace(handle.model.spec, plan=replace(handle.model.spec.plan, name=new_name))
        models.handles[new_name] = handle
        models.ever_loaded.add(new_name)
        logger.info("%s is now named %s", name, new_name)


def _update_unloaded(changes: ModelChanges, entries: dict[str, ModelEntry], models: LoadedModels) -> None:
    """Forget what was noted about changed models, and let requests load the unloaded ones with their new entries."""
    models.failed.difference_update(changes.changed)
    for name, entry in entries.items():
        changed_while_unloaded = name in changes.changed and name in models.on_demand
        enabled_but_unloaded = name in changes.enabled and name not in models.handles
        if changed_while_unloaded or enabled_but_unloaded:
            models.on_demand[name] = Recipe(name, entry)


async def _swap(name: str, leaving: dict[str, ModelEntry], catalog: ModelCatalog, models: LoadedModels) -> bool:
    """Load a new model in place of those that the config has lost. If it fails, keep those, and return False."""
    entries = catalog.entries
    catalog.replace(entries | leaving)  # their aliases work for as long as they answer
    try:
        await models.load(Recipe(name, entries[name], replaces=frozenset(leaving)))
    except SetupError:
        logger.warning("%s stays in place of %s", " and ".join(leaving), name)
        models.on_demand.pop(name, None)
        # The catalog says what is served, so the next reload finds the difference again.
        catalog.replace(leaving | {other: entry for other, entry in entries.items() if other != name})
        return False
    catalog.replace(entries)
    return True


async def _unload(name: str, models: LoadedModels) -> None:
    """Unload a model for good. If it is still loading, wait for that first."""
    await models.settle()
    while (handle := models.handles.get(name)) and handle.model is None:
        await asyncio.wait([handle.ready])
    models.on_demand.pop(name, None)
    if handle:
        models.retire(handle)


async def _reload(name: str, before: ModelEntry, catalog: ModelCatalog, models: LoadedModels) -> None:
    try:
        await models.load(Recipe(name, catalog.entries[name]), again=True)
    except SetupError:
        logger.warning("%s keeps its former keys", name)
        catalog.entries[name] = before  # so the next reload finds the difference again


def _is_stale(entry: ModelEntry, plan: ModelPlan, config: Configuration) -> bool:
    """Return whether a model's tabby_config.yml now says something else than when the model was loaded."""
    return _from_folder(config.with_folder(entry, plan.source.folder)) != _from_folder(plan.entries)


def _from_folder(entries: Entries) -> dict[str, object]:
    return {key: entry.value for key, entry in entries.items() if FOLDER_FILE in entry.origin}


def _load_values(entry: ModelEntry) -> list[dict[str, object]]:
    """Return the values whose change needs a reload. Origins are left out, as they change whenever a line moves."""
    return [
        {key: given.value for key, given in entries.items() if key not in _KEYS_WITHOUT_RELOAD}
        for entries in (entry.below, entry.above)
    ]
