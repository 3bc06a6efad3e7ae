"""Finds the LoRA adapters that a model's config names."""

from pathlib import Path
from typing import Any

from tabby_core.api import Adapter, Backend, SetupError
from tabby_core.config.entries import Entries
from tabby_core.config.settings import AdapterSettings, ModelSettings
from tabby_core.models.files.folder import visible_paths
from tabby_core.runtime.spelling import suggestion


def adapter_names(settings: ModelSettings) -> list[str]:
    """Return the names of the folders and files in `lora_dir` that could be adapters."""
    paths = visible_paths(Path(settings.lora_dir).expanduser())
    return [path.name for path in paths if path.is_dir() or path.stat().st_size]


def configured_adapters(settings: ModelSettings, entries: Entries, backend: Backend[Any]) -> tuple[Adapter, ...]:
    """Return the adapters to apply. One that cannot be used is an error, since the base model would answer for it."""
    folder = Path(settings.lora_dir).expanduser()
    adapters = []
    for lora in settings.loras:
        item = AdapterSettings(lora) if isinstance(lora, str) else lora
        if item.name in (None, ""):
            continue
        name = str(item.name)
        origin = entries["loras"].origin
        path = (folder / Path(name).expanduser()).absolute()
        if not backend.takes_adapters:
            message = f"the {backend.name} backend has no LoRA, so it cannot apply '{name}'"
            raise SetupError(f"{origin}: {message}; give this model `loras: []`")
        if not path.exists():
            hint = suggestion(name, adapter_names(settings))
            raise SetupError(f"{origin}: there is no adapter '{name}' in {folder}{hint}")
        adapters.append(Adapter(name, path, 1.0 if item.scaling is None else item.scaling))
    return tuple(adapters)
