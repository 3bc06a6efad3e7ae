"""The Hugging Face hub's cache on this machine: what it holds, and downloads into it that survive an interruption.

The cache keeps each file's content in `blobs/HASH`, and a link to it in `snapshots/COMMIT/`. The hub's library deletes
a download that was interrupted. So a resumable one is written to `blobs/HASH.partial` here, checked against its hash
and renamed, and the library then only makes the link.

`refs/REVISION` names the commit that is used without the hub. So it moves to a newer commit only once that commit's
weights have arrived.
"""

import hashlib
import os
import re
import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from tabby_core.api import SetupError

_PARTIAL = ".partial"
_COMMIT = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and its folder in the cache."""

    repository: str
    folder: Path

    @property
    def _home(self) -> Path:
        return self.folder.parent.parent  # the repository's folder

    def unfinished_downloads(self) -> list[Path]:
        return sorted(self._home.glob(f"blobs/*{_PARTIAL}"))

    def download(self, file: str) -> None:
        """Download one file, from where the last attempt stopped. This blocks, and shows its progress on a terminal."""
        from huggingface_hub import hf_hub_download

        locks = self._home.parent / ".locks" / self._home.name  # those that the library takes
        blob = resumable_blob(self.repository, self.folder.name, file, self._home / "blobs", locks=locks)
        link = Path(hf_hub_download(self.repository, file, revision=self.folder.name))
        if blob and not link.is_symlink():
            blob.unlink(missing_ok=True)  # where there are no links, as on Windows, the library has copied it

    def make_current(self, revision: str | None, *, only_if_first: bool = False) -> None:
        """Point `refs/REVISION` at this commit. With `only_if_first`, a ref that exists already stays as it is."""
        ref = self._home / "refs" / (revision or "main")
        if ref.name == self.folder.name or not _COMMIT.fullmatch(self.folder.name):  # a ref maps a name to a commit
            return
        with suppress(OSError):  # a cache may be read-only
            if ref.exists() and (only_if_first or commit_in(ref) == self.folder.name):
                return
            ref.parent.mkdir(parents=True, exist_ok=True)
            # It is written aside and then renamed, because a full disk must not leave the ref empty.
            unfinished = self._home / f".ref-{os.getpid()}"
            unfinished.write_text(self.folder.name)
            unfinished.replace(ref)


def resumable_blob(
    repository: str, commit: str | None, file: str, blobs: Path, token: str | None = None, locks: Path | None = None
) -> Path | None:
    """Download a file into `blobs` from where the last attempt stopped. Return None if only the library can get it."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    url = hf_hub_url(repository, file, revision=commit)
    metadata = get_hf_file_metadata(url, token=token, retry_on_errors=True)
    size = metadata.size or 0
    etag = metadata.etag or ""
    # Only large files are named by their SHA-256, and the hub gives the very largest only through its library.
    if not (_SHA256.fullmatch(etag) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE):
        return None
    for folder in filter(None, (locks, blobs)):
        folder.mkdir(parents=True, exist_ok=True)
    blob = blobs / etag
    with WeakFileLock(locks / f"{blob.name}.lock") if locks else nullcontext():
        if not blob.exists():
            _complete(blob, url, size, file, token)
    return blob


def _complete(blob: Path, url: str, size: int, file: str, token: str | None) -> None:
    """Download the rest of a blob into its partial file, and rename that if its hash is the blob's name."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    partial = blob.with_suffix(_PARTIAL)
    with partial.open("a+b") as stream:
        done = stream.tell()
        free = shutil.disk_usage(blob.parent).free
        if size - done > free:
            message = f"{file} needs {(size - done) / 1e9:.1f} GB more, and {blob.parent} has {free / 1e9:.1f} GB free"
            raise SetupError(f"{message}; make room, or use a folder on another disk, as with HF_HOME")
        if done < size:
            headers = build_hf_headers(token=token)
            http_get(url, stream, resume_size=done, headers=headers, expected_size=size, displayed_filename=file)
        stream.seek(0)
        is_intact = hashlib.file_digest(stream, "sha256").hexdigest() == blob.name
    if not is_intact:
        partial.unlink()
        raise SetupError(f"the download of {file} is damaged, so it was deleted; try again")
    partial.replace(blob)


def snapshots_of(repository: str, revision: str | None) -> list[Snapshot]:
    """Return the commits in the cache that a revision has stood for, with the present one first and then the newest."""
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    revision_ref = home / "refs" / (revision or "main")
    commit = commit_in(revision_ref) if revision_ref.is_file() else revision_ref.name  # a revision may be a commit
    present = home / "snapshots" / commit
    folders = [present] if _COMMIT.fullmatch(present.name) and present.is_dir() else []
    # The cache does not say of which branch an earlier commit was, so that is known only if there is no other.
    if [ref for ref in home.glob("refs/**/*") if ref.is_file()] == [revision_ref]:
        earlier = (folder for folder in home.glob("snapshots/*") if folder != present and folder.is_dir())
        folders += sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)
    return [Snapshot(repository, folder) for folder in folders]


def commit_in(ref: Path) -> str:
    return ref.read_text(encoding="utf-8", errors="replace").strip()


def cached_snapshots() -> dict[str, Snapshot]:
    """Return the models in the cache by the names that reach them. This needs no network."""
    from huggingface_hub import constants

    snapshots = {}
    # `scan_cache_dir` is not used, because it leaves out a whole repository for one broken link.
    for home in sorted(Path(constants.HF_HUB_CACHE).expanduser().glob("models--*")):
        repository = home.name.removeprefix("models--").replace("--", "/")
        # `main` sorts last, so it names a commit that has several refs.
        refs = sorted(home.glob("refs/*"), key=lambda ref: ref.name == "main")
        revision_by_commit = {commit_in(ref): ref.name for ref in refs if ref.is_file()}
        for folder in sorted(home.glob("snapshots/*")):
            revision = revision_by_commit.get(folder.name, folder.name)
            name = repository if revision == "main" else f"{repository}@{revision}"
            snapshots[name] = Snapshot(repository, folder)
    return dict(sorted(snapshots.items()))
