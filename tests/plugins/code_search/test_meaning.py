"""Search with an embedding model: `tabby-core index` stores the vectors, and a running server uses them."""

import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from tabby_core.api import ApiError, Embeddings, SetupError
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.services.server import open_services
from tabby_plugins.code_search import meaning, vector_indexer
from tabby_plugins.code_search.command import index_command
from tabby_plugins.code_search.embedder import Embedder
from tabby_plugins.code_search.provider import CodeSearch
from tests.support.client import served
from tests.support.weights.embedding_gguf import E5, MINILM, hub_folder

MODELS = [
    {"model_name": repository, "alias": alias, "isolate": False, "threads": 1}
    for repository, alias in ((MINILM, "small"), (E5, "other"))
]
FILES = {
    "tools.py": '''
def remove_tree(path):
    """Delete a directory and all files below it."""

def parse_config(text):
    """Read the settings."""

class Mailer:
    def __init__(self):
        """Connect to the SMTP server."""

class Canvas:
    def __init__(self):
        """Allocate the pixels of an image."""
''',
    "math.go": "package m\n\n// Returns the average of the numbers.\nfunc Mu(x []int) int { return 0 }\n",
}
QUESTION = "erase folder recursively"  # None of its words is in the code.


class Site:
    """A repository, and a server that stays up while its index changes."""

    def __init__(self, folder):
        self.repository, self.index_folder, self._file = folder / "code", folder / "data/index", folder / "config.yml"
        self._plugins = Plugins()
        models = [
            model | {"model_name": str(hub_folder(model["model_name"])), "load_on_start": False} for model in MODELS
        ]
        self.config = {"data_dir": str(folder / "data"), "models": models, "code_search": {"embedding_model": "small"}}

    def index(self, *arguments, model="small"):
        self._file.write_text(json.dumps(self.config | {"code_search": {"embedding_model": model}}))
        command = index_command(lambda _: Configuration(self._plugins, self._file), open_services)
        return CliRunner().invoke(command, [*arguments, str(self.repository)], catch_exceptions=False).stdout

    def search(self, query, **parameters):
        return self.client.get("/v1beta/search", params={"q": query} | parameters).raise_for_status().json()

    def names(self, query, **parameters):
        return [hit["doc"]["name"] for hit in self.search(query, **parameters)["hits"]]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.repository.mkdir()
    with served(site.config) as site.client:
        yield site


@pytest.fixture
def site(running):
    shutil.rmtree(running.index_folder, ignore_errors=True)
    for name, text in FILES.items():
        (running.repository / name).write_text(text)
    return running


def test_a_question_finds_a_definition_that_shares_no_word_with_it(site):
    assert "small: 7 definitions embedded, 0 unchanged" in site.index()
    assert site.names(QUESTION)[0] == "remove_tree"
    assert site.names("arithmetic mean")[0] == "Mu"  # by the comment above it
    assert "SMTP" in site.search("outgoing email kind:method")["hits"][0]["doc"]["body"]
    assert site.names("parse_config")[0] == "parse_config"
    assert site.names(f"{QUESTION} language:go") == ["Mu"]
    assert site.names(f"{QUESTION} name:canvas") == ["Canvas"]
    assert site.names(f'"{QUESTION}"') == site.names("erase AND folder") == []
    assert site.search(QUESTION)["num_hits"] == 7
    assert site.names(QUESTION, limit=3) + site.names(QUESTION, offset=3) == site.names(QUESTION)


async def test_a_models_prompts_are_found_in_any_case():
    async def embed(texts, model, prompt_name):
        used.append(prompt_name)
        return Embeddings(model, [], 0)

    used = []
    embedder = Embedder(SimpleNamespace(embed=embed), "m", frozenset({"Query", "Passage", "Clustering"}))
    await embedder.queries(["a"])
    await embedder.documents(["b"])
    assert used == ["Query", "Passage"]


def test_only_new_texts_are_embedded_and_an_interrupted_run_goes_on(site, monkeypatch, caplog):
    documents, calls = Embedder.documents, iter(range(3))  # the probe, and two requests

    async def failing_later(self, texts):
        if next(calls, None) is None:
            raise ApiError("out of memory")
        return await documents(self, texts)

    with monkeypatch.context() as patch:
        patch.setattr(vector_indexer, "TEXTS_PER_REQUEST", 2)
        patch.setattr(Embedder, "documents", failing_later)
        with pytest.raises(SetupError, match=r"keywords are indexed.*out of memory"):
            site.index()
    assert site.names("settings") == ["parse_config"]
    assert "incomplete" in caplog.text
    assert "3 definitions embedded, 4 unchanged" in site.index()

    (site.repository / "tools.py").write_text(FILES["tools.py"].replace("remove_tree", "purge"))
    assert "1 definitions embedded, 6 unchanged" in site.index()
    assert site.names(QUESTION)[0] == "purge"
    assert "7 definitions embedded" in site.index("--rebuild")


def test_keywords_work_and_the_log_says_why_whenever_the_vectors_do_not(site, caplog, monkeypatch):
    def assert_keywords_only(cause):
        caplog.clear()
        assert (site.names("settings"), site.names(QUESTION)) == (["parse_config"], [])
        [message] = [record.message for record in caplog.records if record.name == meaning.__name__]
        assert cause in message

    def replace_file(**arrays):
        np.savez(site.index_folder / "new.npz", **arrays)
        (site.index_folder / "new.npz").replace(site.index_folder / "vectors.npz")

    with pytest.raises(SetupError, match="there is no model 'absent'"):
        site.index(model="absent")
    assert_keywords_only("the index has no vectors: run `tabby-core index`")
    replace_file(header=np.frombuffer(b'{"version": 2}', np.uint8))
    assert_keywords_only("format 2")
    replace_file()
    assert_keywords_only("cannot be read")
    site.index(model="other")  # Its vectors have the same width.
    assert_keywords_only("another model, then named 'other'")
    assert "7 definitions embedded" in site.index()

    async def unavailable(*_):
        raise ApiError("it has crashed")

    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "queries", unavailable)
        assert_keywords_only("it has crashed")
    with monkeypatch.context() as patch:
        patch.setattr(meaning, "SECONDS_TO_WAIT", 0)
        assert_keywords_only("no answer")
    (site.repository / "math.go").write_text("package m\n")
    site.index(model=None)
    assert_keywords_only("older than the index")


def test_an_index_from_before_vectors_opens_and_can_get_them(site):
    """The archive was made by commit 23bf3d0, from one file with `remove_tree` and `parse_config`."""
    with zipfile.ZipFile(Path(__file__).with_name("index_v1.zip")) as archive:
        archive.extractall(site.index_folder.parent)
    assert site.names("settings") == ["parse_config"]
    for name in FILES:
        (site.repository / name).unlink()
    assert "2 definitions embedded" in site.index()
    assert site.names(QUESTION) == ["remove_tree", "parse_config"]


async def test_snippets_for_completions_never_ask_the_model(workspace):
    workspace.write(FILES).index()
    provider = CodeSearch(workspace.data_dir)
    provider.use_embedding_model(services=None, model="small")
    assert provider.related("remove_tree(", "python", 1)[0].name == "remove_tree"
