import subprocess
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tabby_core.api import SetupError
from tabby_plugins.code_search.command import index_command
from tabby_plugins.code_search.provider import CodeSearch
from tabby_plugins.code_search.settings import SearchSettings


class Workspace:
    """A repository, its index, and a provider that stays open between searches, as in a server."""

    def __init__(self, folder):
        self.repository = folder / "repository"
        self.repository.mkdir()
        self.data_dir = folder / "data"
        self.provider = CodeSearch(self.data_dir)

    def write(self, files):
        for path, content in files.items():
            file = self.repository / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def run(self, *arguments, **settings):
        """Run `tabby-core index`. A SetupError's line is added to the output, as the core would print it."""
        config = SimpleNamespace(data_dir=self.data_dir, section=lambda _: SearchSettings(**settings))
        result = CliRunner().invoke(index_command(lambda _: config, None), arguments)
        if not isinstance(result.exception, SetupError | SystemExit | None):
            raise result.exception
        return SimpleNamespace(ok=result.exit_code == 0, output=f"{result.output}{result.exception or ''}")

    def index(self, **settings):
        result = self.run(str(self.repository), **settings)
        assert result.ok, result.output
        return result.output

    def hits(self, query):
        return self.provider.search(query, 1000, 0).hits

    def names(self, query="kind:function"):
        return [hit.name for hit in self.hits(query)]

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *arguments], cwd=self.repository, check=True, capture_output=True)

    def commit(self, files):
        self.write(files)
        for arguments in (["init"], ["add", "--all"], ["commit", "--message=Change"]):
            self.git(*arguments)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)
