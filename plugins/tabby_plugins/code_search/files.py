"""Lists and reads a repository's source files, and honours its .gitignore files.

Symbolic links are never followed. One that leaves the repository must not be read, and one that stays inside it leads
to a file that is listed anyway.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from tabby_plugins.code_search.languages import BY_SUFFIX, suffix_of

Stamp = tuple[int, int, int]  # a file's size, mtime and ctime, which show whether it has changed

_NEVER_SOURCE = (".git", ".hg", ".svn", "node_modules")
_MAX_MEAN_LINE = 500


class SkippedFileError(Exception):
    """A file is not indexed because it is binary, generated or minified. The message says which."""


class SourceFile(Struct, frozen=True):
    """One file of a repository that may be indexed."""

    location: str  # the absolute path
    path: str  # the path within the repository, with bytes that are not valid Unicode escaped
    size: int
    stamp: Stamp

    def read(self) -> str:
        text = Path(self.location).read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise SkippedFileError("it is binary, or UTF-16 rather than UTF-8")
        if len(text) > _MAX_MEAN_LINE * (text.count("\n") + 4):  # the 4 lets a short file have a long line
            raise SkippedFileError("its lines are so long that it must be generated or minified")
        return text


class _Rule(Struct, frozen=True):
    """One line of a .gitignore."""

    folder_length: int  # the length of the absolute path of the folder that the pattern is relative to
    pattern: re.Pattern[str]
    only_folders: bool
    ignores: bool  # false for a pattern that starts with !


def source_files(root: Path, skipped: dict[str, str]) -> Iterator[SourceFile]:
    """Yield the files in known languages that git would not ignore. Note in `skipped` why a path cannot be listed."""
    base = _with_slash(root)
    pending = [(base, _inherited_rules(root))]
    while pending:
        folder, rules = pending.pop()
        rules = _rules_in(folder, rules)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            if folder == base:  # an unreadable repository must not look like an empty one
                raise
            skipped[_printable(folder.removeprefix(base))] = str(error.strerror)
            continue
        for entry in entries:
            path = _printable(entry.path.removeprefix(base))
            try:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in _NEVER_SOURCE and not _ignored(entry.path, rules, is_folder=True):
                        pending.append((entry.path + "/", rules))
                elif _is_source(entry) and not _ignored(entry.path, rules, is_folder=False):
                    status = entry.stat(follow_symlinks=False)
                    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                    yield SourceFile(entry.path, path, status.st_size, stamp)
            except OSError as error:
                skipped[path] = str(error.strerror)


def _is_source(entry: os.DirEntry[str]) -> bool:
    return suffix_of(entry.name) in BY_SUFFIX and entry.is_file(follow_symlinks=False)


def _ignored(location: str, rules: list[_Rule], *, is_folder: bool) -> bool:
    for rule in rules:
        if (is_folder or not rule.only_folders) and rule.pattern.search(location[rule.folder_length :]):
            return rule.ignores
    return False


def _rules_in(folder: str, inherited: list[_Rule]) -> list[_Rule]:
    """Return a folder's rules, the strongest first: as in git, a deeper .gitignore leads, and info/exclude is last."""
    return _read_rules(folder, ".gitignore") + inherited + _read_rules(folder, ".git/info/exclude")


def _read_rules(folder: str, name: str) -> list[_Rule]:
    """Return the rules of an ignore file in reverse order, because a later rule overrides an earlier one."""
    file = Path(folder, name)
    try:
        if not file.is_file() or file.is_symlink():
            return []
        lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    except OSError:
        return []
    rules = []
    for line in reversed(lines):
        with suppress(ValueError, re.error):  # a malformed pattern is skipped, as git does
            only_folders = line.rstrip().endswith("/")
            glob = line.rstrip().removesuffix("/") if only_folders else line
            pattern, ignores = GitIgnoreSpecPattern.pattern_to_regex(glob)
            if pattern is not None:
                # pathspec also matches everything under a matched folder, and this turns that off. The walk already
                # skips ignored folders, and a negated rule must not apply to a folder's contents.
                exact = pattern.replace("(?P<ps_d>/)", "(?!)")
                rules.append(_Rule(len(folder), re.compile(exact), only_folders, bool(ignores)))
    return rules


def _inherited_rules(root: Path) -> list[_Rule]:
    """Return the ignore rules of the folders above `root` in its git work tree."""
    chain = [root, *root.parents]
    # The work tree's top folder is the nearest with a .git. Outside git it is `root`, so nothing is inherited.
    top = next((depth for depth, folder in enumerate(chain) if os.path.lexists(folder / ".git")), 0)
    rules: list[_Rule] = []
    for depth in range(top, 0, -1):
        rules = _rules_in(_with_slash(chain[depth]), rules)
        if _ignored(chain[depth - 1].as_posix(), rules, is_folder=True):
            return []  # they ignore `root` itself, but the operator asked for that folder
    return rules


def _with_slash(folder: Path) -> str:
    return folder.as_posix().rstrip("/") + "/"


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
