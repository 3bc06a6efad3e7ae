"""Keeps a shallow clone of each remote repository in data_dir/repositories. Git runs without prompts."""

import hashlib
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tabby_plugins.code_search.repositories import Repository, RepositoryError
from tabby_plugins.code_search.store import make_private

_TIP = "refs/indexed"  # the ref in a clone that holds the fetched commit
_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "https:ssh:file",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_LFS_SKIP_SMUDGE": "1",
}
# These variables are removed. If a git hook runs the indexer, they point at the hook's own repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_HELPER = r"""!answer() { printf 'username=%s\npassword=%s\n' "$TABBY_GIT_USER" "$TABBY_GIT_PASSWORD"; }; answer"""


class CloneStore:
    """Creates, updates and removes the clones. It is safe to use only while the index's write lock is held."""

    def __init__(self, data_dir: Path, timeout: float) -> None:
        self._folder = data_dir.resolve() / "repositories"
        self._timeout = timeout
        make_private(self._folder)

    def update(self, repository: Repository) -> Path:
        """Fetch and check out the latest commit of the default branch, and return the clone's folder."""
        clone = self._place(repository.url)
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        clone.mkdir(exist_ok=True)
        # An interrupted run leaves lock files behind.
        for stale in [*clone.glob(".git/*.lock"), *clone.glob(".git/refs/*.lock")]:
            stale.unlink()
        self._git(repository, "init", "--quiet", "--template=")  # harmless if repeated; copies no hooks
        self._git(repository, "fetch", "--quiet", "--depth=1", "--no-tags", "--", repository.url, f"+HEAD:{_TIP}")
        self._git(repository, "checkout", "--quiet", "--force", "--detach", _TIP)
        return clone

    def remove(self, url: str) -> None:
        shutil.rmtree(self._place(url), ignore_errors=True)

    def _place(self, url: str) -> Path:
        return self._folder / hashlib.sha256(url.encode()).hexdigest()[:16]

    def _git(self, repository: Repository, *arguments: str) -> None:
        """Run git in the repository's clone. If it fails, raise `RepositoryError` with what it printed."""
        environment = {name: value for name, value in os.environ.items() if name not in _LOCATIONS} | _ENVIRONMENT
        # No hook runs, and no garbage collection stays behind in the background.
        options = ["-c", f"core.hooksPath={os.devnull}", "-c", "gc.autoDetach=false"]
        if credentials := repository.credentials:  # git gets them through its environment, and never in a URL
            # The empty value turns off the user's credential helpers, which might store the secret. `_HELPER` then
            # gives the credentials to this host only.
            host = repository.url.removeprefix("https://").partition("/")[0]
            options += ["-c", "credential.helper=", "-c", f"credential.https://{host}.helper={_HELPER}"]
            environment |= {"TABBY_GIT_USER": credentials.user, "TABBY_GIT_PASSWORD": credentials.password}
        complaint = _run(["git", *options, *arguments], self._place(repository.url), environment, self._timeout)
        if complaint is None:
            return
        secret = credentials and (credentials.password or credentials.user)
        if secret:  # the git server may have repeated it in its error
            complaint = complaint.replace(secret, "***")
        raise RepositoryError(f"git {arguments[0]} failed: {' '.join(complaint.split())}")


def _run(command: list[str], folder: Path, environment: dict[str, str], timeout: float) -> str | None:
    """Run a command. Return None if it succeeds, and otherwise the error's text."""
    if shutil.which(command[0]) is None:
        return "git is not installed"
    # The command gets a session of its own. So ssh has no terminal to prompt on, and one signal ends all its processes.
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            _, complaint = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return f"it did not finish in {timeout:g} s (code_search.git_timeout)"
        finally:
            if process.returncode is None:  # after a timeout or an interrupt
                with suppress(ProcessLookupError):
                    if os.name == "posix":
                        os.killpg(process.pid, signal.SIGKILL)
                    else:
                        process.kill()
    return complaint if process.returncode else None
