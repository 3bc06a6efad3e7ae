"""Parses the name of a repository: a folder, which is read in place, or a git URL, which is cloned."""

import re
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from tabby_core.api import SetupError

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<userinfo>.*)@)?(?P<address>.*)", re.DOTALL)
_SCP_STYLE = re.compile(r"(?:\w[\w.+-]*@)?\w[\w.-]+:(?!:)[^@\s]+")  # such as git@host:team/project.git
_HOST_AND_PATH = re.compile(r"[\w\[][^?#\s]*")


class RepositoryError(Exception):
    """A repository cannot be read or fetched. Its entries in the index are left unchanged."""


class Credentials(Struct, frozen=True):
    """The user name and password from an https URL. `repr` hides them."""

    user: str
    password: str

    def __repr__(self) -> str:
        return "Credentials(...)"


class Repository(Struct, frozen=True):
    """One repository to index."""

    url: str  # identifies the repository; it holds no credentials, so it is safe to store or show
    folder: Path | None = None  # None if it must be cloned
    credentials: Credentials | None = None


def parse_repository(text: str) -> Repository:
    """Read a name from the command line or the config. A folder that is missing fails later, when it is read."""
    text = text.strip()
    if not text or not text.isprintable():
        raise SetupError("a repository's name is empty, or holds a control character")
    if text.lower().startswith("file:///"):
        folder = Path(unquote(text[len("file://") :])).resolve()
        # A file URL of a git repository, bare or not, is cloned. That of any other folder is read in place.
        is_git = (folder / ".git").exists() or (folder / "HEAD").exists()
        return Repository(folder.as_uri(), None if is_git else folder)
    if url := _URL.fullmatch(text):
        return _remote(url["scheme"].lower(), url["userinfo"] or "", url["address"].rstrip("/"))
    folder = Path(text).expanduser().resolve()
    if not folder.is_dir():
        if _SCP_STYLE.fullmatch(text):
            return Repository(text.rstrip("/"))
        # These are git's `helper::address`, and `user:password@host`. The text may hold a secret, so is not shown.
        if "::" in text or re.search(":.*@", text):
            raise SetupError("a repository is neither a folder nor an https, ssh or file URL")
    return Repository(folder.as_uri(), folder)


def _remote(scheme: str, userinfo: str, address: str) -> Repository:
    """Check the parts of `scheme://userinfo@address`, and keep the credentials out of the repository's URL."""
    shown = f"{scheme}://{re.split('[?#]', address)[0]}"  # without any part that may hold a secret
    if scheme not in ("https", "ssh"):
        raise SetupError(f"{shown}: a git URL must start with https://, ssh:// or file:///")
    if "/" in userinfo:  # the @ may as well belong to the path
        raise SetupError(f"{shown}: this URL is ambiguous; write / in a password as %2F, and @ in a path as %40")
    if not _HOST_AND_PATH.fullmatch(address):
        raise SetupError(f"{shown}: a git URL must name a host, and have no spaces, query or fragment")
    user, _, password = userinfo.partition(":")
    # The user stays in the URL, as part of the address. A password is dropped, because ssh cannot use it.
    if scheme == "ssh":
        return Repository(f"ssh://{user}@{address}" if user else shown)
    if not unquote(userinfo).isprintable():
        raise SetupError(f"{shown}: the credentials hold a control character")
    return Repository(shown, credentials=Credentials(unquote(user), unquote(password)) if userinfo else None)
