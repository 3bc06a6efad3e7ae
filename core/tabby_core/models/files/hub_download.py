"""Copies a repository of the Hugging Face hub into an ordinary folder, with the hub's library.

The files go to a hidden folder first, and get their place once all have arrived, so half a model is never where it
could be loaded. That folder outlasts a failure, and the same download then continues in it. The work is done in a child
process, because the library cannot be interrupted.
"""

import hashlib
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct

from tabby_core.api import ApiError
from tabby_core.models.files import hub
from tabby_core.models.files.folder import is_path
from tabby_core.models.files.hub_cache import resumable_blob
from tabby_core.runtime.child_process import Channel, ChildLostError, ChildProcess
from tabby_core.runtime.threads import run_detached

_LAYOUT = "v1"  # of the hidden folder, in which `files` has the whole files and `blobs` the unfinished ones


class Download(Struct, frozen=True):
    """The arguments of `Models.download`."""

    repository: str
    folder: str
    revision: str | None
    token: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    chunk_bytes: int


class Downloads:
    """The downloads that are running. It is used on the event loop."""

    def __init__(self) -> None:
        self._targets: set[Path] = set()

    async def run(self, wanted: Download, parent: Path) -> Path:
        """Return the new folder. If the caller is cancelled, the download stops."""
        target = _free_place(parent, wanted)
        if target in self._targets:
            raise ApiError(f"{target.name!r:.100} is being downloaded already", param="folder_name")
        # The hidden folder's name is the same for each attempt at this download, so that a later one finds it.
        digest = hashlib.sha256(f"{wanted.repository}\n{target.name}".encode()).hexdigest()[:16]
        hidden = target.with_name(f".download-{_LAYOUT}-{digest}")
        child = ChildProcess(_serve)
        self._targets.add(target)
        try:
            child.send((wanted, hidden, target))
            if failure := await run_detached(child.receive):
                message, field = failure
                raise ApiError(message, param=field, code="download_failed")
        except ChildLostError:
            raise ApiError(f"the download's process {child.end()}", code="download_failed") from None
        finally:
            child.end()
            self._targets.remove(target)
            _drop_what_is_of_no_use(hidden)
        return target


def _free_place(parent: Path, wanted: Download) -> Path:
    name = wanted.folder or wanted.repository.split("/")[-1]
    field = "folder_name" if wanted.folder else "repo_id"
    if not _is_bare_name(name) or name.startswith("."):
        raise ApiError(f"{field}: {name!r:.100} is not a plain name for a folder", param=field)
    target = parent.absolute() / name
    if target.exists() or target.is_symlink():
        raise ApiError(f"{name!r:.100} exists already: remove it, or give another folder_name", param="folder_name")
    return target


def _is_bare_name(name: str) -> bool:
    return name.isprintable() and name != "" and not is_path(name)


def _drop_what_is_of_no_use(hidden: Path) -> None:
    """Delete the library's own unfinished files, which it never continues, and the folder if nothing has arrived."""
    with suppress(OSError):
        for file in list(hidden.glob("files/.cache/**/*.incomplete")):
            file.unlink()
        kept = (file for file in hidden.rglob("*") if ".cache" not in file.relative_to(hidden).parts)
        if not any(file.is_file() and file.stat().st_size for file in kept):
            shutil.rmtree(hidden)


def _serve(channel: Channel) -> None:
    """Do one download, and answer with None or with the failure's message and field. This is the child's function."""
    wanted, hidden, target = channel.receive()
    try:
        _download(wanted, hidden, target)
    except ApiError as error:
        channel.send((error.message, error.param))
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        reason = hub.reason_for(error, wanted.repository, wanted.revision)
        reason = reason.replace(wanted.token, "...") if wanted.token else reason
        channel.send((f"{wanted.repository!r:.100} was not downloaded: {reason}", "repo_id"))
    else:
        channel.send(None)


def _download(wanted: Download, hidden: Path, target: Path) -> None:
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    constants.DOWNLOAD_CHUNK_SIZE = wanted.chunk_bytes or constants.DOWNLOAD_CHUNK_SIZE
    repository, token = wanted.repository, wanted.token
    folder = hidden / "files"
    commit, listed = hub.within(hub.SECONDS_TO_LIST, lambda: hub.list_revision(repository, wanted.revision, token))
    files = _chosen(listed, wanted)
    for file in files:
        path = folder / file
        blob = None if path.exists() else resumable_blob(repository, commit, file, hidden / "blobs", token)
        if blob:
            path.parent.mkdir(parents=True, exist_ok=True)
            blob.replace(path)
        else:  # the library gets what cannot be resumed, and replaces what an earlier attempt took from another commit
            hf_hub_download(repository, file, revision=commit, token=token, local_dir=folder)
    chosen_paths = {folder / file for file in files}
    for path in sorted(folder.rglob("*"), reverse=True):  # the library's notes, and what only an earlier attempt chose
        if path.is_file() and path not in chosen_paths:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    folder.rename(target)
    shutil.rmtree(hidden)


def _chosen(files: list[str], wanted: Download) -> list[str]:
    files = [file for file in files if any(fnmatch(file, pattern) for pattern in wanted.include or ["*"])]
    files = [file for file in files if not any(fnmatch(file, pattern) for pattern in wanted.exclude)]
    if not files:
        raise ApiError("no file of the repository matches include and exclude", param="include")
    if unsafe := [file for file in files if not all(map(_is_bare_name, file.split("/")))]:
        raise ApiError(f"the repository's file {unsafe[0]!r:.100} would lie outside its folder", param="repo_id")
    return files
