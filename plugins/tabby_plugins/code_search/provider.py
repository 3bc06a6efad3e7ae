"""The search provider that answers from the index. It imports tantivy only once there is an index or a model."""

from __future__ import annotations

import threading
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tabby_core.api import ApiError, SearchHit, SearchProvider, SearchResult, Services, SetupError
from tabby_plugins.code_search.languages import BY_SUFFIX

if TYPE_CHECKING:
    from tantivy import Searcher

    from tabby_plugins.code_search.meaning import MeaningSearch


def missing_extra() -> str | None:
    grammars = {language.grammar.partition(":")[0] for language in BY_SUFFIX.values()}
    for package in ("tantivy", "tree_sitter", "pathspec", *sorted(grammars)):
        if find_spec(package) is None:
            return f"code search needs {package}: run `pip install '.[search]'` in tabby-core's folder"
    return None


class CodeSearch(SearchProvider):
    """Searches the index. Each search checks it for changes with one `stat`, so a new index needs no restart."""

    name = "code_search"

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "index"
        self._meaning: MeaningSearch | None = None
        self._lock = threading.Lock()
        self._revision: object = None
        self._searcher: Searcher | None = None

    def unavailable(self) -> str | None:
        return missing_extra()

    def use_embedding_model(self, services: Services, model: str) -> None:
        """Match by meaning too, from now on. Call this on the event loop. `related` never waits for the model."""
        from tabby_plugins.code_search.meaning import MeaningSearch

        self._meaning = MeaningSearch(self._folder, services, model)

    def search(self, query: str, limit: int, offset: int) -> SearchResult | None:
        if (searcher := self._current()) is None:
            return None
        from tabby_plugins.code_search.search import search

        return search(searcher, query, limit, offset, self._meaning)

    def related(self, code: str, language: str, limit: int) -> list[SearchHit]:
        if (searcher := self._current()) is None:
            return []
        from tabby_plugins.code_search.related import related

        return related(searcher, code, language, limit)

    def _current(self) -> Searcher | None:
        """Return a searcher of the latest commit, or None if nothing is indexed."""
        if not self._folder.is_dir():  # checked first, so that a server without an index never imports tantivy
            return None
        from tabby_plugins.code_search import store

        with self._lock:
            revision = store.revision(self._folder)  # changes with each commit, and is None before the first
            if revision != self._revision:
                try:
                    searcher = store.open_index(self._folder).searcher() if revision else None
                except SetupError as error:
                    raise ApiError(f"Code search is off, because {error}.", status=501) from error
                self._searcher = searcher if searcher and searcher.num_docs else None
                self._revision = revision
            return self._searcher
