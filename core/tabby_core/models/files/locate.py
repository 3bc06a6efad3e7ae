"""Finds a model by its name, which is a path, a name in a store, or owner/repository[@revision][:variant] on the hub.

The stores are `model_dir`, Ollama's store and LM Studio's folder. A download is whole if it has all the files that a
load needs. For a hub id, a whole download comes first, then a store's copy, and only then the hub itself.
"""

import glob
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from tabby_core.api import ModelSource, SetupError
from tabby_core.config.sources import FOLDER_FILE
from tabby_core.models.files import hub
from tabby_core.models.files.folder import local_source, visible_paths
from tabby_core.models.files.hub_cache import Snapshot, snapshots_of
from tabby_core.models.stores.found import FoundModel, by_other_name
from tabby_core.runtime.spelling import suggestion

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(:(?P<variant>[\w.-]+))?")
SMALL_FILES = ["*.json", "*.jinja", FOLDER_FILE]
_SECONDS_IF_ON_DISK = 3  # how long each question to the hub may take, if the model could start without it
_SECONDS_BEFORE_ASKING_AGAIN = 60  # so that a silent hub costs that time once, and not for each model and each step


def served_name(model_name: str) -> str:
    """Return the name that requests use for a model, which is the last part of its path or hub id."""
    path = Path(model_name)
    return path.resolve().name if path.name in ("", "..") else path.name


class Location:
    """Where one model's files are. Its methods block, and download what is on the hub."""

    _hub_is_silent_until = 0.0

    def __init__(self, model_name: str, model_dir: Path, stored: Callable[[], list[FoundModel]] = list) -> None:
        """Raise for a name that is neither on disk nor a hub id. `stored` lists the stores' models when needed."""
        self.found: FoundModel | None = None  # if a store has the model
        self._name = model_name
        self._model_dir = model_dir
        self._stored = stored
        self._snapshot: Snapshot | None = None  # in the hub's cache, once `source` has found it
        self._is_newest = False  # the hub has said that the revision is at that snapshot
        path = Path(model_name).expanduser()
        self._path = next((place for place in (model_dir / path, path) if place.exists()), None)
        # A name such as models/x is taken for a path and not a hub id if its first part is a folder here.
        hub_id = None if self._path or path.parent.is_dir() else HUB_ID.fullmatch(model_name)
        self._repository = hub_id["repository"] if hub_id else ""
        self._revision = hub_id["revision"] if hub_id else None
        self._variant = hub_id["variant"] if hub_id else None
        if self._path is None and hub_id is None:
            in_any_case = [other for other in visible_paths(model_dir) if other.name.lower() == model_name.lower()]
            self._path = in_any_case[0] if len(in_any_case) == 1 else self._in_a_store()

    def source(self, is_whole: Callable[[ModelSource], bool] = lambda _source: False) -> ModelSource:
        """Return the model's folder and its list of files. Of a model on the hub, only the small files are fetched."""
        if self._path:
            return local_source(self._path, self._model_dir)
        repository, revision = self._repository, self._revision
        cached = snapshots_of(repository, revision)
        whole = next((snapshot for snapshot in cached if self._holds_model(snapshot, is_whole)), None)
        if not whole and (copy := self.copy_in_a_store()):
            logger.info("Using %s for %s. To download it instead, name %s@main", copy.path, self._name, repository)
            self.found = copy
            self._path = copy.path
            return self.source()
        if whole and time.monotonic() < Location._hub_is_silent_until:
            return self._adopt(whole)
        try:
            return self._ask_the_hub(_SECONDS_IF_ON_DISK if whole else None)
        except Exception as error:  # the hub's errors share no base with those of its HTTP client
            # A whole download serves after any failure. A partial one does not serve if the hub has refused.
            if not whole and (not cached or hub.refusal(error, repository, revision)):
                raise self._not_given(error) from error
            if isinstance(error, hub.HubSilenceError):
                Location._hub_is_silent_until = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN
            reason = hub.reason_for(error, repository, revision)
            logger.warning("Using the cached files of %s, as the hub did not give it: %s", self._name, reason)
            return self._adopt(whole or cached[0])

    def copy_in_a_store(self) -> FoundModel | None:
        """Return the model in a store that has this name, which may also be a hub id."""
        if not self.is_on_hub:
            return self.found
        return _named(self._name, [model for model in self._stored() if not model.error])

    @property
    def is_on_hub(self) -> bool:
        return self._path is None

    def fetch(self, files: list[str], *, resumable: bool = False) -> None:
        """Download those of a hub model's files that are missing. Call `source` first."""
        if not (self.is_on_hub and files):
            return
        snapshot = self._snapshot
        assert snapshot
        missing = [file for file in files if not (snapshot.folder / file).exists()]
        try:
            # The hub's library is faster, but it cannot continue a download that was interrupted.
            if resumable or snapshot.unfinished_downloads():
                for file in missing:
                    snapshot.download(file)
            if patterns := [glob.escape(file) for file in missing if not (snapshot.folder / file).exists()]:
                self._download(patterns, revision=snapshot.folder.name)
        except SetupError:
            raise
        except Exception as error:
            raise self._not_given(error) from error

    def mark_whole(self) -> None:
        """Note that all the files which a load needs have arrived, so that these are used without the hub."""
        if self.is_on_hub and self._snapshot and self._is_newest:
            self._snapshot.make_current(self._revision)

    def _in_a_store(self) -> Path:
        """Return the path of the stores' model that has this name, and set `found`. Raise if there is no usable one."""
        is_path = Path(self._name).expanduser().is_absolute()
        models = [] if is_path else self._stored()
        lowered = [structs.replace(model, other_names=tuple(map(str.lower, model.other_names))) for model in models]
        found = _named(self._name, models) or _named(self._name.lower(), lowered)
        if found is None:
            places = f" in {self._model_dir}, the working folder, Ollama's store or LM Studio's folder"
            names = [*(model.name for model in models), *(path.name for path in visible_paths(self._model_dir))]
            hint = suggestion(self._name, names)
            raise SetupError(f"there is no model '{self._name}'{'' if is_path else places}{hint}")
        if found.error:
            raise SetupError(f"'{found.name}' cannot be loaded: {found.error}")
        self.found = found
        return found.path

    def _ask_the_hub(self, seconds: float | None) -> ModelSource:
        """Fetch the small files of the revision's newest commit. The result also lists the files not yet on disk."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        repository, revision = self._repository, self._revision
        commit, files = hub.within(seconds or hub.SECONDS_TO_LIST, lambda: hub.list_revision(repository, revision))
        with disable_progress_bars():  # the library draws them even for small files that it has already
            snapshot = Snapshot(repository, hub.within(seconds, lambda: self._download(SMALL_FILES, commit)))
        snapshot.make_current(revision, only_if_first=True)  # an older commit stays current until `mark_whole`
        source = self._adopt(snapshot)
        self._is_newest = True
        return structs.replace(source, files=tuple(files) or source.files)

    def _adopt(self, snapshot: Snapshot) -> ModelSource:
        self._snapshot = snapshot
        return self._source_in(snapshot)

    def _source_in(self, snapshot: Snapshot) -> ModelSource:
        return structs.replace(local_source(snapshot.folder, self._model_dir), variant=self._variant)

    def _holds_model(self, snapshot: Snapshot, is_whole: Callable[[ModelSource], bool]) -> bool:
        try:
            return is_whole(self._source_in(snapshot))
        except SetupError:  # such as another quantisation than the one that is named
            return False

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        import huggingface_hub

        return Path(huggingface_hub.snapshot_download(self._repository, revision=revision, allow_patterns=patterns))

    def _not_given(self, error: Exception) -> SetupError:
        reason = hub.reason_for(error, self._repository, self._revision)
        return SetupError(f"'{self._name}' is not on disk, and the Hugging Face hub did not give it: {reason}")


def _named(name: str, models: list[FoundModel]) -> FoundModel | None:
    """Other names must match in case: LM Studio calls its copy qwen/qwen3-8b, while Qwen/Qwen3-8B is the hub's."""
    by_own_name = next((model for model in models if model.name.lower() == name.lower()), None)
    return by_own_name or by_other_name(models).get(name)
