"""Lists the models in a folder, by asking the backends which of its files and folders they could load.

A folder has one of three layouts: Ollama's store, one model in each file or subfolder, or LM Studio's
`PUBLISHER/REPOSITORY`. The last two may be mixed. A variant is one of several models in a folder, such as the Q8_0
quantisation among its GGUF files.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import Any

from msgspec import structs

from tabby_core.api import Backend, ModelSource, SetupError
from tabby_core.models.files.folder import local_source, visible_paths
from tabby_core.models.stores import lm_studio, ollama
from tabby_core.models.stores.found import FoundModel, Store

logger = logging.getLogger(__name__)

_SMALL_FILES = frozenset({"config.json", "tokenizer_config.json", "chat_template.jinja"})
_SECONDS_OF_A_TICK = 2  # the coarsest clock of a file system
_LARGE_BYTES = 2**20


class ModelFinder:
    """Finds models for the backends that `suited` gives for a source, best first. Its methods block.

    It reads a folder's models again only after something there has changed, so a server can ask it at every request.
    """

    def __init__(self, suited: Callable[[ModelSource], list[Backend[Any]]]) -> None:
        self._suited = suited
        # By folder, the time of each watched path, and the models that were found then.
        self._remembered: dict[Path, tuple[dict[Path, float], list[FoundModel]]] = {}

    def everywhere(self, model_dir: Path) -> list[FoundModel]:
        """Return the models in `model_dir`, and then those of Ollama and of LM Studio."""
        places: list[tuple[Path, Store]] = [(model_dir, "model_dir")]
        places += [(folder, "ollama") for folder in ollama.store_folders()]
        try:
            places.append((lm_studio.models_folder(), "lmstudio"))
        except (SetupError, OSError) as error:
            logger.warning("LM Studio's models are left out: %s", error)
        models: dict[str, FoundModel] = {}
        for folder, store in places:
            for model in self.in_folder(folder, store):
                models.setdefault(model.name, model)
        return list(models.values())

    def in_folder(self, folder: Path, store: Store = "model_dir") -> list[FoundModel]:
        """Return the folder's models by name. One that is damaged has an `error`, and what is no model is left out."""
        folder = folder.absolute()
        stamps, models = self._remembered.get(folder, ({}, []))
        if not stamps or any(_stamp(path) != stamp for path, stamp in stamps.items()):
            stamps = {path: _stamp(path) for path in _watched(folder)}
            models = sorted(map(self._checked, self._scan(folder, store)), key=lambda model: model.name)
            # A file system's clock is coarse, so a folder that has just changed may change again under the same time.
            if all(abs(time.time() - stamp) > _SECONDS_OF_A_TICK for stamp in stamps.values()):
                self._remembered[folder] = stamps, models
        return models

    def _scan(self, folder: Path, store: Store) -> Iterator[FoundModel]:
        if ollama.is_store(folder):
            yield from ollama.models_in(folder, store)
            return
        paths = visible_paths(folder)
        yield from self._in_files([path for path in paths if path.is_file()], store)
        for subfolder in filter(Path.is_dir, paths):
            is_publisher = store == "lmstudio" or self._is_publisher(subfolder)
            models = [] if is_publisher else list(self._in_subfolder(subfolder, subfolder.name, store))
            yield from models
            if not models:
                for repository in filter(Path.is_dir, visible_paths(subfolder)):  # each may be a PUBLISHER/REPOSITORY
                    yield from self._in_subfolder(repository, f"{subfolder.name}/{repository.name}", store)

    def _is_publisher(self, folder: Path) -> bool:
        """Return whether a folder holds only folders, and those are not one model's variants, such as Q4_0 and Q8_0."""
        if not all(path.is_dir() for path in visible_paths(folder)):
            return False
        source = local_source(folder)
        backend = self._loader_of(source)
        variants = backend.variants(source) if backend else {}
        named_for_variants = (file.partition("/")[0].endswith(variant) for variant, file in variants.items())
        return not (variants and all(named_for_variants))

    def _checked(self, model: FoundModel) -> FoundModel:
        if model.error:
            return model
        source = local_source(model.path)
        if not (backend := self._loader_of(source)):
            return structs.replace(model, error=f"no backend can load {model.path}")
        missing = [file for file in weights_of(backend, source) if not (source.folder / file).is_file()]
        return structs.replace(model, error=f"{missing[0]} is missing") if missing else model

    def _in_files(self, files: list[Path], store: Store) -> Iterator[FoundModel]:
        """Yield the files that are models, and not parts of one, such as a later shard or a vision projector."""
        first_files: dict[Backend[Any], set[str]] = {}
        for file in files:
            if file.name in _SMALL_FILES:
                continue
            source = local_source(file)
            if not (backend := self._loader_of(source)):
                continue
            if backend not in first_files:
                together = structs.replace(source, files=tuple(sibling.name for sibling in files))
                first_files[backend] = set(backend.variants(together).values())
            knows_variants = type(backend).variants is not Backend.variants  # if not, each file that it loads counts
            if file.name in first_files[backend] or not knows_variants:
                yield FoundModel(name=file.name, store=store, path=file)

    def _in_subfolder(self, folder: Path, name: str, store: Store) -> Iterator[FoundModel]:
        """Yield the folder's model, or each of its variants if it has several."""
        model = FoundModel(name=name, store=store, path=folder)
        try:
            source = local_source(folder)
            backend = self._loader_of(source)
            variants = backend.variants(source) if backend else {}
        except Exception as error:  # whatever is wrong with one folder, the others are still listed
            yield structs.replace(model, error=one_line(error))
            return
        if not backend:
            return
        if len(variants) < 2:
            yield self._named(model, next(iter(variants), None), is_default=True)
            return
        first_file_of_default = next(iter(weights_of(backend, source)), None)
        for variant, file in variants.items():
            named = self._named(model, variant, is_default=file == first_file_of_default)
            yield structs.replace(named, name=f"{name}/{file}", path=folder / file)

    def _named(self, model: FoundModel, variant: str | None, *, is_default: bool) -> FoundModel:
        """Add the model's other names. Only the default variant gets those that name no variant."""
        names = [model.name] if is_default else []
        if "/" in model.name:
            names = lm_studio.names_of(model.name, variant, is_default=is_default, catalog=self._catalog)
        return structs.replace(model, other_names=tuple(names))

    @cached_property
    def _catalog(self) -> dict[str, list[str]]:
        return lm_studio.catalog_names()

    def _loader_of(self, source: ModelSource) -> Backend[Any] | None:
        """Return the best backend, or None if the source is no model."""
        if not (suited := self._suited(source)):
            return None
        best = suited[0]
        # A backend that needs no weights suits any folder, so the folder must then have a model's small files.
        has_small_files = not _SMALL_FILES.isdisjoint(source.files)
        return best if has_small_files or weights_of(best, source) or best.variants(source) else None


def _watched(folder: Path) -> Iterator[Path]:
    """Yield the paths whose times show a change to the models. A folder's own time covers its list of files."""
    yield folder
    yield from filter(Path.is_file, visible_paths(folder))
    is_ollama = ollama.is_store(folder)
    depth = ollama.DEPTH if is_ollama else 3  # PUBLISHER/REPOSITORY/QUANTISATION
    level = [folder]
    for _ in range(depth):
        below = [path for parent in level for path in visible_paths(parent)]
        level = [path for path in below if path.is_dir()]
        yield from level
        # A config.json or a manifest of Ollama's may be rewritten in place, which its folder's time does not show.
        yield from (path for path in below if path.name == "config.json" or (is_ollama and path.parent.name != "blobs"))


def _stamp(path: Path) -> float:
    """Return when a path last changed, or -1 if it is gone. A large file gets 0, as a download keeps changing it."""
    try:
        status = path.stat()
    except OSError:
        return -1
    return 0 if status.st_size > _LARGE_BYTES and S_ISREG(status.st_mode) else status.st_mtime


def weights_of(backend: Backend[Any], source: ModelSource) -> list[str]:
    with suppress(SetupError):  # it has several variants, and none is the default
        return backend.weights(source)
    return []


def one_line(error: Exception) -> str:
    reason = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
    return " ".join(reason.split())
