"""The conformance kit for search providers. A plugin's tests use it like this:

class TestMySearch(SearchConformance):
    def provider(self, repository, data_dir):
        build_my_index(repository, data_dir)
        return MySearch(data_dir)
"""

import math
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tabby_core.api import SearchHit, SearchProvider, SearchResult

_FILES = {
    "app/settings.py": (
        "def parse_config(path):\n    return dict(line.split('=') for line in open(path))\n\n\n"
        "def reload_everything():\n    return parse_config('a'), parse_config('b'), parse_config('c')\n"
    ),
    "app/shapes.py": "".join(
        f"def area_{number}(shape):\n    return shape.width * {number}\n\n" for number in range(9)
    ),
    "web/settings.js": "function loadTheme(path) {\n  return parse_config(path).theme;\n}\n",
}
_AWKWARD_QUERIES = ("", " ", "foo(", "x[0]", "std::vec", '"open', "a AND", "kind:", "*", "\\", "\0", "名前")


class SearchConformance(ABC):
    """The tests for every provider. Subclass it under a name that starts with `Test`, and implement `provider`."""

    @abstractmethod
    def provider(self, repository: Path, data_dir: Path) -> SearchProvider:
        """Return a provider that has indexed this folder of Python and JavaScript. It may keep files in `data_dir`."""

    @pytest.fixture
    def searched(self, tmp_path: Path) -> SearchProvider:
        for path, text in _FILES.items():
            file = tmp_path / "repository" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        (tmp_path / "data").mkdir()
        return self.provider(tmp_path / "repository", tmp_path / "data")

    def test_has_a_name_and_is_available(self, searched: SearchProvider) -> None:
        assert searched.name
        assert searched.unavailable() is None

    def test_a_name_finds_its_definition_first(self, searched: SearchProvider) -> None:
        best = _search(searched, "parse_config").hits[0]
        assert (best.name, best.filepath, best.language) == ("parse_config", "app/settings.py", "python")
        assert "def parse_config(path):" in best.body

    def test_pages_join_up_and_count_all_matches(self, searched: SearchProvider) -> None:
        whole = _search(searched, "shape")
        pages = [_search(searched, "shape", 2, offset) for offset in range(0, whole.total, 2)]
        assert len(pages) > 1
        assert [hit for page in pages for hit in page.hits] == whole.hits
        assert {page.total for page in pages} == {len(whole.hits)}

    @pytest.mark.parametrize(("limit", "offset"), [(0, 0), (1000, 100_000)])
    def test_an_empty_page_still_counts(self, searched: SearchProvider, limit: int, offset: int) -> None:
        assert _search(searched, "shape", limit, offset) == SearchResult([], _search(searched, "shape").total)

    def test_no_text_is_an_error(self, searched: SearchProvider) -> None:
        for text in (*_AWKWARD_QUERIES, "a " * 5000):
            _search(searched, text)
            _check(searched.related(text, "python", 5), 5)
            _check(searched.related("parse_config(", text, 5), 5)

    def test_related_code_is_in_the_language_asked_for(self, searched: SearchProvider) -> None:
        hits = searched.related("theme = loadTheme(path)\nsettings = parse_config(", "python", 2)
        _check(hits, 2)
        assert all(hit.language == "python" for hit in hits)

    def test_threads_get_the_same_answers(self, searched: SearchProvider) -> None:
        queries = ["shape", "parse_config", "loadTheme"] * 20
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(lambda query: _search(searched, query), queries))
        assert together == [_search(searched, query) for query in queries]


def _search(provider: SearchProvider, query: str, limit: int = 1000, offset: int = 0) -> SearchResult:
    result = provider.search(query, limit, offset)
    assert result is not None, "the provider says that nothing is indexed"
    assert result.total >= len(result.hits)
    _check(result.hits, limit)
    return result


def _check(hits: list[SearchHit], limit: int) -> None:
    scores = [hit.score for hit in hits]
    assert len(hits) <= limit
    assert all(map(math.isfinite, scores)), "a score must be a JSON number"
    assert scores == sorted(scores, reverse=True), "the best hit must come first"
    assert all(0 <= hit.id < 2**31 for hit in hits), "an id must fit a signed 32-bit integer, and not be negative"
