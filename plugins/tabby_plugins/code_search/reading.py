"""Reads and parses the next few files on other threads, since tree-sitter releases Python's global lock."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tabby_plugins.code_search.definitions import Definition, find_definitions
from tabby_plugins.code_search.files import SourceFile
from tabby_plugins.code_search.languages import language_of

THREADS = 2  # more would not help: parsing is half of the work, and the rest needs the global lock
AHEAD = 8  # files

ParsedFile = tuple[str, list[Definition]]  # the name of a file's language, and its definitions


def read_ahead(files: Iterable[SourceFile]) -> Iterator[Future[ParsedFile]]:
    with ThreadPoolExecutor(THREADS) as pool:
        started: deque[Future[ParsedFile]] = deque()
        for file in files:
            started.append(pool.submit(_read, file))
            if len(started) > AHEAD:
                yield started.popleft()
        yield from started


def _read(file: SourceFile) -> ParsedFile:
    text = file.read()
    language = language_of(file.path, text)
    return language.name, list(find_definitions(text, language))
