"""The API keys that the server accepts. Changes to their file are picked up while it runs."""

import hmac
import logging
from pathlib import Path

from tabby_core.api import SetupError
from tabby_core.http.keys.editing import create_keys_file
from tabby_core.http.keys.file import Key, read_keys

logger = logging.getLogger(__name__)


class ApiKeys:
    """The keys in the file, which is created if it is missing. It is used on the event loop."""

    def __init__(self, file: Path) -> None:
        self._file = file.absolute()
        if made := create_keys_file(self._file):
            message = "New keys are in %s, and are shown only now.\nAPI key: %s\nAdmin key: %s"
            logger.info(message, self._file.name, *(key.secret for key in made))
        self._version = self._current_version()
        self._keys = read_keys(self._file)

    def match(self, presented: list[str]) -> Key | None:
        """Return the presented key that allows the most, or None if the file has none of them."""
        if self._current_version() not in (self._version, None):
            self.reread()
        as_sent = [text.encode("latin-1") for text in presented]  # headers are decoded as Latin-1
        matches = [key for given in as_sent for key in self._keys if hmac.compare_digest(key.secret.encode(), given)]
        return max(matches, key=lambda key: key.access == "admin", default=None)

    def reread(self) -> None:
        self._version = self._current_version()
        try:
            self._keys = read_keys(self._file)
        except SetupError as error:
            logger.warning("The keys stay as they were: %s", error)

    def _current_version(self) -> tuple[int, int, int] | None:
        """Return a value that changes whenever the file does, or None if the file is gone."""
        try:
            status = self._file.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino
