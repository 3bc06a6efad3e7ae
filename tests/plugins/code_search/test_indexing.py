import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tabby_core.api import ApiError
from tabby_plugins.code_search import indexer
from tabby_plugins.code_search.settings import SearchSettings


def functions(*names):
    return {f"{name}.py": f"def {name}(): ...\n" for name in names}


def test_nothing_is_indexed_at_first(workspace):
    assert workspace.provider.search("a", 10, 0) is None
    assert workspace.provider.related("a(", "python", 10) == []
    assert "nothing to index" in workspace.run().output


def test_only_what_changed_is_read_and_an_open_provider_sees_it(workspace, monkeypatch):
    workspace.write(functions("kept", "edited", "deleted")).index()
    assert sorted(workspace.names()) == ["deleted", "edited", "kept"]
    (workspace.repository / "deleted.py").unlink()
    workspace.write({"edited.py": "def renamed(): ...\n"} | functions("added"))
    read, real_read = [], indexer.SourceFile.read
    monkeypatch.setattr(indexer.SourceFile, "read", lambda file: read.append(file.path) or real_read(file))

    assert "2 files read (2 definitions), 1 unchanged, 1 deleted" in workspace.index()
    assert "0 files read (0 definitions), 3 unchanged, 0 deleted" in workspace.index()
    assert read == ["added.py", "edited.py"]
    assert sorted(workspace.names()) == ["added", "kept", "renamed"]


def test_an_edit_that_keeps_size_and_time_is_seen(workspace):
    workspace.write({"a.py": "def old(): ..."}).index()
    before = (workspace.repository / "a.py").stat()
    workspace.write({"a.py": "def new(): ..."})
    os.utime(workspace.repository / "a.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    workspace.index()
    assert workspace.names() == ["new"]


def test_files_as_people_save_them_give_the_same_definition(workspace):
    clean = "def load():\n    return 1\n"
    saved = {
        "clean.py": clean,
        "windows.py": b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode(),
        "latin.py": b"# caf\xe9\n" + clean.encode(),
        os.fsdecode(b"caf\xe9.py"): clean,
    }
    workspace.write(saved).index()
    assert [hit.body for hit in workspace.hits("load")] == [clean.rstrip()] * len(saved)


def test_a_file_that_cannot_be_used_is_named_and_the_run_goes_on(workspace, monkeypatch):
    real_read = Path.read_text

    def read_text(file, **options):  # permissions would not stop root
        """The error is faked, because file permissions would not stop root."""
        if file.name == "locked.py":
            raise PermissionError(13, "Permission denied")
        return real_read(file, **options)

    unusable = {"wide.py": "def wide(): ...".encode("utf-16"), "huge.py": "def huge(): ...\n" * 1000}
    workspace.write(functions("good", "locked") | unusable | {"min.js": "function a(){};" * 500})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        output = workspace.index(max_file_bytes=10_000)
    for line in (
        "'locked.py': Permission",
        "'wide.py': it is binary",
        "'huge.py': it is larger",
        "'min.js': its lines",
    ):
        assert line in output
    assert workspace.names() == ["good"]
    workspace.index(max_file_bytes=10_000)
    assert sorted(workspace.names()) == ["good", "locked"]


KILLED_RUN = """
import os, pathlib, signal, sys
from tabby_plugins.code_search import SearchSettings, indexer, repositories

def until_killed(files):
    yield from files
    os.kill(os.getpid(), signal.SIGKILL)

run = indexer.Indexer(pathlib.Path(sys.argv[1]), SearchSettings(), rebuild=sys.argv[3] == "True")
run.update(repositories.parse_repository(sys.argv[2]), track=until_killed)
"""


@pytest.mark.parametrize("rebuild", [False, True])
def test_a_killed_run_leaves_the_old_index_whole(workspace, rebuild):
    workspace.write({"a.py": "def old(): ..."}).index()
    workspace.write({"a.py": "def newer(): ..."})
    command = [sys.executable, "-c", KILLED_RUN, workspace.data_dir, workspace.repository, str(rebuild)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert workspace.names() == ["old"]
    workspace.index()
    assert workspace.names() == ["newer"]


def test_ctrl_c_leaves_the_old_index_whole(workspace, monkeypatch):
    workspace.write({"a.py": "def old(): ..."}).index()
    workspace.write({"a.py": "def newer(): ..."})
    monkeypatch.setattr(
        indexer.store, "definition_document", lambda *_: signal.default_int_handler(signal.SIGINT, None)
    )
    assert not workspace.run(str(workspace.repository)).ok
    assert workspace.names() == ["old"]


def test_a_second_run_is_told_of_the_first(workspace):
    with closing(indexer.Indexer(workspace.data_dir, SearchSettings())):
        assert "another `tabby-core index` is running" in workspace.run(str(workspace.repository)).output


def test_a_missing_folder_keeps_its_definitions_and_spares_the_others(workspace):
    workspace.write({"one/a.py": "def first(): ...", "two/b.py": "def second(): ..."})
    both = (str(workspace.repository / "one"), str(workspace.repository / "two"))
    assert workspace.run(repositories=both).ok
    shutil.rmtree(both[0])
    workspace.write({"two/b.py": "def third(): ..."})
    for flags in ([], ["--rebuild"]):
        result = workspace.run(*flags, repositories=both)
        assert not result.ok
        assert "No such file or directory" in result.output
        assert sorted(workspace.names()) == ["first", "third"]


def test_repositories_leave_the_way_they_came(workspace):
    workspace.write({f"{name}/a.py": f"def {name}(): ..." for name in ("listed", "unlisted", "named")})
    listed, unlisted, named = (str(workspace.repository / name) for name in ("listed", "unlisted", "named"))
    workspace.run(repositories=(listed, unlisted))
    workspace.run(named, named + "/", repositories=(listed,))
    assert sorted(workspace.names()) == ["listed", "named", "unlisted"]
    workspace.run(repositories=(listed,))
    assert sorted(workspace.names()) == ["listed", "named"]
    assert "is not indexed" in workspace.run("--remove", unlisted).output
    workspace.run("--remove", named, listed)
    assert workspace.provider.search("listed", 10, 0) is None


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [("format.json", '{"version": 2}', "has format 2"), ("meta.json", "{", "cannot be read")],
)
def test_an_unreadable_index_is_refused_until_it_is_rebuilt(workspace, file, content, cause):
    workspace.write(functions("load")).index()
    assert json.loads((workspace.data_dir / "index" / "format.json").read_text()) == {"version": 1}
    (workspace.data_dir / "index" / file).write_text(content)
    with pytest.raises(ApiError, match=f"{cause}.*--rebuild") as refusal:
        workspace.names()
    assert refusal.value.status == 501
    assert cause in workspace.run(str(workspace.repository)).output
    assert workspace.run("--rebuild", str(workspace.repository)).ok
    assert workspace.names() == ["load"]


def test_loading_the_plugin_imports_nothing_heavy():
    check = "import sys, tabby_plugins.code_search; print(*{'tantivy', 'tree_sitter', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check]).split() == []
