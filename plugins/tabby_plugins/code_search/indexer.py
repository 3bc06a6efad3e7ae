"""Updates the index from repositories. It reads only the files that have changed since the last run.

No change is visible until `commit`, so an interrupted run leaves the index as it was.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from tabby_core.api import SetupError
from tabby_plugins.code_search import store
from tabby_plugins.code_search.clones import CloneStore
from tabby_plugins.code_search.files import SkippedFileError, SourceFile, source_files
from tabby_plugins.code_search.reading import read_ahead
from tabby_plugins.code_search.repositories import Repository, RepositoryError
from tabby_plugins.code_search.settings import SearchSettings

Tracker = Callable[[Sequence[SourceFile]], Iterable[SourceFile]]  # wraps the list of files to show progress


class UpdateSummary(Struct):
    """The counts of files and definitions from updating one repository."""

    read: int = 0
    definitions: int = 0
    unchanged: int = 0
    deleted: int = 0
    skipped: dict[str, str] = {}  # the reason for each skipped path


class Indexer:
    """Changes the index, and holds its write lock until it is closed."""

    def __init__(self, data_dir: Path, settings: SearchSettings, *, rebuild: bool = False) -> None:
        self._folder = data_dir / "index"
        self._max_file_bytes = settings.max_file_bytes
        self._clones = CloneStore(data_dir, settings.git_timeout)
        self._removed: list[str] = []  # the URLs whose clones are deleted after the commit
        self._changed = rebuild
        with self._writing():
            index = store.open_or_create(self._folder, replace_unreadable=rebuild)
            self._writer = index.writer(num_threads=1)  # this takes the write lock
            index.reload()  # another run may have committed between opening the index and taking the lock
            searcher = index.searcher()
            urls = [] if rebuild else store.indexed_urls(searcher)
            self.manifests = {url: store.read_manifest(searcher, url) for url in urls}
            if rebuild:
                self._writer.delete_all_documents()

    def update(self, repository: Repository, *, configured: bool = False, track: Tracker = iter) -> UpdateSummary:
        """Index a repository's changed files. `configured` records that the config lists it."""
        url = repository.url
        summary = UpdateSummary()
        files = self._list(repository, summary.skipped)
        old_manifest = self.manifests.get(url)
        old_stamps = old_manifest.files if old_manifest else {}
        stamps = {file.path: file.stamp for file in files}
        changed = [file for file in files if old_stamps.get(file.path) != file.stamp]
        summary.unchanged = len(files) - len(changed)
        summary.deleted = len(old_stamps.keys() - stamps.keys())

        with self._writing():
            for path, stamp in old_stamps.items():
                if stamps.get(path) != stamp:  # the file has changed or is gone, so its definitions go
                    self._writer.delete_documents_by_term("file", store.file_key(url, path))
            for file, reading in zip(track(changed), read_ahead(changed), strict=True):
                try:
                    language, definitions = reading.result()
                except SkippedFileError as reason:  # it keeps its stamp, so it is not read again until it changes
                    summary.skipped[file.path] = str(reason)
                except OSError as error:
                    summary.skipped[file.path] = str(error.strerror)
                    del stamps[file.path]  # so that the next run tries again
                else:
                    for ordinal, found in enumerate(definitions):
                        self._writer.add_document(store.definition_document(url, file.path, language, ordinal, found))
                    summary.definitions += len(definitions)
                    summary.read += 1

            manifest = store.Manifest(url, configured, stamps)
            self.manifests[url] = manifest
            if manifest != old_manifest:
                self._writer.delete_documents_by_term("manifest_of", url)
                self._writer.add_document(store.manifest_document(manifest))
                self._changed = True
        return summary

    def remove(self, url: str) -> None:
        del self.manifests[url]
        with self._writing():
            self._writer.delete_documents_by_term("repository", url)
            self._writer.delete_documents_by_term("manifest_of", url)
        self._removed.append(url)
        self._changed = True

    def commit(self) -> None:
        if self._changed:
            with self._writing():
                self._writer.commit()
        for url in self._removed:
            self._clones.remove(url)

    def close(self) -> None:
        """Release the lock, and discard the changes that were not committed."""
        with self._writing():
            self._writer.wait_merging_threads()

    def _list(self, repository: Repository, skipped: dict[str, str]) -> list[SourceFile]:
        """Return the files to index, after fetching a remote repository. Note the others in `skipped`."""
        try:
            root = repository.folder or self._clones.update(repository)
            files = list(source_files(root, skipped))
        except OSError as error:
            raise RepositoryError(f"{error.strerror}: {error.filename}") from error
        huge = {file.path for file in files if file.size > self._max_file_bytes}
        skipped.update(dict.fromkeys(sorted(huge), "it is larger than code_search.max_file_bytes"))
        return [file for file in files if file.path not in huge]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn the errors of tantivy and of the disk into `SetupError`."""
        try:
            yield
        except (OSError, ValueError) as error:  # tantivy raises ValueError for every failure
            reason = "another `tabby-core index` is running; wait for it to end" if "LockBusy" in str(error) else error
            raise SetupError(f"cannot update the index in {self._folder}: {reason}") from error
