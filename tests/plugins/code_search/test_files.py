import os
import subprocess
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tabby_plugins.code_search.files import source_files

TREE = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/b/", "a/b/a/") for name in ("x.py", "y.rs")]
PATTERNS = "* ** a b /a a/ /b/ */ a/* a/** a/**/ **/b a/**/x.py a/b *.py /x.py x.py/ [xy].rs ?.py b/*.rs #a [ \\"
IGNORE_FILE = st.lists(
    st.builds(str.__add__, st.sampled_from(["", "", "!"]), st.sampled_from(PATTERNS.split())), max_size=4
)


def listed(root):
    skipped = {}
    paths = sorted(file.path for file in source_files(root, skipped))
    assert not skipped
    return paths


@given(st.dictionaries(st.sampled_from([".gitignore", "a/.gitignore", ".git/info/exclude"]), IGNORE_FILE, min_size=1))
def test_it_ignores_what_git_ignores(ignore_files):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
        for path, lines in ({path: [] for path in TREE} | ignore_files).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text("\n".join(lines))
        command = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
        kept = subprocess.check_output(command, cwd=root, text=True).split()
        assert listed(root) == sorted(path for path in kept if path in TREE)


def test_an_ignore_file_from_windows_works(workspace):
    workspace.write({".gitignore": b"\xef\xbb\xbfa.py\r\nout/\r\n", "a.py": "", "b.py": "", "out/c.py": ""})
    assert listed(workspace.repository) == ["b.py"]


def test_a_subfolder_obeys_its_work_tree_unless_it_is_itself_ignored(workspace):
    workspace.write({".gitignore": "*_pb.py\nout/*\n", "src/a.py": "", "src/a_pb.py": "", "out/lib/b.py": ""})
    workspace.git("init")
    assert listed(workspace.repository / "src") == ["a.py"]
    assert listed(workspace.repository / "out" / "lib") == ["b.py"]


def test_links_and_pipes_are_left_alone(workspace, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "secret.py").write_text("*")
    root = workspace.write({"a.py": ""}).repository
    (root / "folder").symlink_to(tmp_path / "outside")
    (root / "file.py").symlink_to(tmp_path / "outside" / "secret.py")
    (root / ".gitignore").symlink_to(tmp_path / "outside" / "secret.py")
    (root / "loop").symlink_to(root)
    os.mkfifo(root / "pipe.py")
    assert listed(root) == ["a.py"]
