"""Deletes a revision of a model, or some of its files, from the Hugging Face hub's cache.

`hub_cache.py` describes the cache. Revisions may share a blob, so it goes only with its last link. The hub's library
could plan this too, but it skips a repository that has one broken link, and it follows links out of the cache.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tabby_core.api import SetupError
from tabby_core.models.files.folder import visible_paths
from tabby_core.models.files.hub_cache import commit_in

_FOLDERS_OF_THE_CACHE = ("blobs", "refs", "snapshots", "trees")


@dataclass(frozen=True)
class Removal:
    """What deleting some paths in one repository's snapshots takes away. Nothing changes until `carry_out`."""

    home: Path  # the repository's folder in the cache
    paths: tuple[Path, ...]  # whole snapshots, or files in one
    refs: tuple[Path, ...] = ()

    @classmethod
    def of_revision(cls, folders: Sequence[Path], revision: str | None) -> "Removal":
        """Take a revision with its snapshots. If another branch or tag is at the same commit, only the name goes."""
        home = folders[0].parent.parent
        commits = {folder.name for folder in folders}
        refs = tuple(ref for ref in home.glob("refs/**/*") if ref.is_file() and commit_in(ref) in commits)
        revision_ref = home / "refs" / (revision or "main")
        if revision_ref in refs and len(refs) > 1:
            return cls(home, paths=(), refs=(revision_ref,))
        return cls(home, paths=tuple(folders), refs=refs)

    @property
    def takes_all(self) -> bool:
        return all(folder in self.paths for folder in self.home.glob("snapshots/*") if folder.is_dir())

    @property
    def size(self) -> int:
        """The bytes of the content that goes."""
        copies = (file for file in _files_in(self.paths) if not file.is_symlink())  # in a cache without links
        return sum(file.stat().st_size for file in (*self._blobs(), *copies) if file.is_file())

    def foreign_files(self) -> list[Path]:
        """Return the files that would go although no download has put them there, such as a conversion's output."""
        # A download is a link to a blob. Only in a cache without any link, as on Windows, is it the file itself.
        has_links = any(file.is_symlink() for file in _files_in([self.home / "snapshots"]))
        foreign = []
        for file in _files_in(self.paths):
            is_link_or_hidden = file.is_symlink() or file.name.startswith(".")
            is_in_linked_folder = any(folder.is_symlink() for folder in file.parents if self.home in folder.parents)
            if is_in_linked_folder or (has_links and not is_link_or_hidden):
                foreign.append(file)
        if self.takes_all:
            foreign += [path for path in visible_paths(self.home) if path.name not in _FOLDERS_OF_THE_CACHE]
        return foreign

    def carry_out(self) -> None:
        """Delete the paths, with the refs and blobs that go with them. Raise `SetupError` if any is left."""
        from huggingface_hub import scan_cache_dir

        snapshots = frozenset(path for path in self.paths if path.is_dir())
        # The library does the deleting, as it knows the content that repositories share. Its plan starts out empty.
        plan = scan_cache_dir(self.home.parent).delete_revisions()
        if self.takes_all and not self.home.is_symlink():
            plan = replace(plan, repos=frozenset({self.home}))
        else:
            plan = replace(plan, snapshots=snapshots, refs=frozenset(self.refs), blobs=self._blobs())
        try:
            for file in set(self.paths) - snapshots:  # the plan can hold whole snapshots, but not files in one
                file.unlink(missing_ok=True)
        except OSError as error:
            raise SetupError(f"cannot delete {error.filename}: {error.strerror}") from None
        plan.execute()
        for path in (*plan.repos, *plan.snapshots, *plan.refs, *plan.blobs):
            if os.path.lexists(path):
                raise SetupError(f"cannot delete {path}")

    def _blobs(self) -> frozenset[Path]:
        present = frozenset(self.home.glob("blobs/*"))
        if self.takes_all:
            return present  # with those of unfinished downloads
        going = set(_files_in(self.paths))
        staying = set(_files_in([self.home / "snapshots"])) - going
        return present & (_targets(going) - _targets(staying))


def _files_in(paths: Iterable[Path]) -> list[Path]:
    below = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return [file for file in below if file.is_symlink() or file.is_file()]


def _targets(files: Iterable[Path]) -> set[Path]:
    return {Path(os.path.normpath(file.parent / file.readlink())) for file in files if file.is_symlink()}
