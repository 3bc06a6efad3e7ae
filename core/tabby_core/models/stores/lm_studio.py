"""Finds LM Studio's folder, which holds `PUBLISHER/REPOSITORY/FILE`, and the names that it gives those models."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from tabby_core.api import SetupError
from tabby_core.config.yaml_file import plain, read_yaml
from tabby_core.models.files.folder import read_json, read_text


class _Settings(Struct, rename="camel"):
    downloads_folder: str | None = None


class _Source(Struct):
    user: str = ""
    repo: str = ""


class _Base(Struct):
    sources: list[_Source] = []


class _CatalogEntry(Struct):
    """A model.yaml, which gives one name to the repositories that hold a model in several formats."""

    model: str
    base: list[_Base]


def models_folder() -> Path:
    home = _home()
    return Path(read_json(home / "settings.json", _Settings).downloads_folder or home / "models").expanduser()


def catalog_names() -> dict[str, list[str]]:
    """Return names such as qwen/qwen3-8b, by the `publisher/repository` in lower case that each stands for."""
    names: dict[str, list[str]] = {}
    with suppress(SetupError, OSError):
        for file in sorted(_home().glob("hub/models/*/*/model.yaml")):
            with suppress(SetupError, msgspec.ValidationError):  # such as an entry that only refers to another
                entry = msgspec.convert(plain(read_yaml(file)), _CatalogEntry)
                for source in (source for base in entry.base for source in base.sources):
                    names.setdefault(f"{source.user}/{source.repo}".lower(), []).append(entry.model)
    return names


def names_of(repository: str, variant: str | None, *, is_default: bool, catalog: dict[str, list[str]]) -> list[str]:
    """Return the names of one variant, as the hub and LM Studio spell them: Qwen/Qwen3-GGUF:Q8_0 and qwen3@q8_0."""
    _, _, without_publisher = repository.partition("/")
    lower_case = repository.lower()
    without_gguf = lower_case.removesuffix("-gguf")
    _, _, shortest = without_gguf.partition("/")
    lm_studio_names = [lower_case, without_gguf, shortest, *catalog.get(lower_case, ())]
    names = [repository, without_publisher, *lm_studio_names] if is_default else []
    if variant:
        names += [f"{repository}:{variant}", f"{repository}:{variant.lower()}"]
        names += [f"{name}@{variant.lower()}" for name in lm_studio_names]
    return names


def _home() -> Path:
    pointer = Path("~/.lmstudio-home-pointer").expanduser()
    former = Path("~/.cache/lm-studio").expanduser()
    if pointer.is_file() and (chosen := read_text(pointer).strip()):
        return Path(chosen)
    return former if former.is_dir() else Path("~/.lmstudio").expanduser()
