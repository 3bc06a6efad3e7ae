"""Asks the Hugging Face hub what a repository holds, without waiting long, and says in plain words why it refuses."""

from collections.abc import Callable, Collection
from concurrent.futures import wait
from typing import TypeVar

from tabby_core.runtime.threads import start_detached

T = TypeVar("T")

SECONDS_TO_LIST = 60  # the library sets no time limit on a listing
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HubSilenceError(Exception):
    """The hub has not answered in time."""


def within(seconds: float | None, ask: Callable[[], T]) -> T:
    """Return the result of a call to the hub, or raise `HubSilenceError` and leave the call to end by itself."""
    answer = start_detached(ask)
    if not wait([answer], seconds).done:
        raise HubSilenceError(f"it has not answered in {seconds:g} s")
    return answer.result()


def list_revision(repository: str, revision: str | None, token: str | None = None) -> tuple[str | None, list[str]]:
    """Return the commit from which the hub serves a revision, and its files."""
    import huggingface_hub

    files = huggingface_hub.list_repo_files(repository, revision=revision, token=token)
    return served_commit(repository, revision, files, token), files


def served_commit(repository: str, revision: str | None, files: Collection[str], token: str | None) -> str | None:
    """Return the commit from which the hub serves a revision's files, or the revision if no small file can tell.

    The answer comes with a file, and not from the hub's API, because a mirror may name a newer commit than it holds.
    Only the file's headers are fetched, because a download would move the revision in the cache to that commit.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    file = next((name for name in ("config.json", "README.md", ".gitattributes") if name in files), None)
    if file is None:
        return revision
    url = hf_hub_url(repository, file, revision=revision)
    return get_hf_file_metadata(url, token=token, retry_on_errors=True).commit_hash or revision


def refusal(error: BaseException | None, repository: str, revision: str | None) -> str | None:
    """Return what to do if the hub has turned the request down, or None if the failure has another cause."""
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/{repository}"
    while error:
        if isinstance(error, errors.GatedRepoError):
            return f"it is gated: accept its licence at {page}, and then {_LOG_IN} with a token of that account"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no branch, tag or commit '{revision}': see those at {page}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"there is no such repository, or it is private: check the spelling, and for a private one {_LOG_IN}"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            return f"access was refused (status {error.response.status_code}): {_LOG_IN} with a token that may read it"
        error = error.__cause__  # the library may wrap the refusal in another error
    return None


def reason_for(error: Exception, repository: str, revision: str | None) -> str:
    """Return the cause of any failure of the library, in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return refusal(error, repository, revision) or first_line or type(error).__name__
