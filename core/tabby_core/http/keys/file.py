"""Reads api_tokens.yml, which holds the API keys.

Version 1 is TabbyAPI's file, in which `api_key` and `admin_key` are each one key or a list. Version 2 adds
`format_version` and `key_names`, which maps a name to one of those keys. A name grants nothing, so a program that knows
only version 1 admits the same keys. Version 3 adds `key_limits`, which maps a name to its limits. A file gets that
version only with its first limit, and an older tabby-core then refuses it instead of ignoring the limits.
"""

import hashlib
import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tabby_core.api import Access, SetupError
from tabby_core.config.entries import Entry, build, convert, field_types
from tabby_core.config.yaml_file import entries_of, read_yaml
from tabby_core.runtime.request_context import KeyLimits

logger = logging.getLogger(__name__)

KEYS_FILE = Path("api_tokens.yml")
FORMAT_VERSION = 3
VERSION_WITHOUT_LIMITS = 2
LEVELS: dict[str, Access] = {"api_key": "user", "admin_key": "admin"}


@dataclass(frozen=True)
class Key:
    """One key of the file."""

    secret: str = field(repr=False)
    access: Access
    name: str = ""
    limits: KeyLimits = field(default_factory=KeyLimits)

    @cached_property
    def id(self) -> str:
        """A hash of the key, which may be stored and shown."""
        return hashlib.sha256(self.secret.encode()).hexdigest()

    @property
    def short_id(self) -> str:
        """The start of `id`, by which an operator picks a key that has no name."""
        return self.id[:12]


def read_keys(file: Path) -> list[Key]:
    entries = entries_of(read_yaml(file, as_text=True), file, str(file))
    version = entries.get("format_version")
    if version and convert("format_version", version, int) > FORMAT_VERSION:
        raise SetupError(f"{version.origin}: this file is from a newer tabby-core, and this one reads {FORMAT_VERSION}")
    names = _names_by_secret(entries["key_names"]) if "key_names" in entries else {}
    texts_by_level = {level: convert(level, entries[level], tuple[str, ...]) for level in LEVELS if level in entries}
    limits = _limits_by_name(entries["key_limits"], set(names.values())) if "key_limits" in entries else {}
    keys = []
    for level, texts in texts_by_level.items():
        for text in texts:
            if secret := text.strip():
                name = names.get(secret, "")
                keys.append(Key(secret, LEVELS[level], name, limits.get(name.lower(), KeyLimits())))
    # An empty list says that the last key was revoked. A file without even that is more likely half written.
    if not keys and () not in texts_by_level.values():
        raise SetupError(f"{file} has neither api_key nor admin_key; delete it to get new ones")
    return keys


def keys_for(access: Access, file: Path) -> list[Key]:
    """Return the keys for a command to use, best first: one of this level, without limits, and in nobody's name."""
    return sorted(read_keys(file), key=lambda key: (key.access != access, key.limits != KeyLimits(), bool(key.name)))


def _names_by_secret(entry: Entry) -> dict[str, str]:
    # `convert` would show the value in its error, and that holds keys.
    if not isinstance(entry.value, dict) or any(isinstance(secret, list | dict) for secret in entry.value.values()):
        raise SetupError(f"{entry.origin}: key_names takes lines of the form 'NAME: KEY'")
    return {secret.strip(): str(name) for name, secret in entry.value.items() if secret}


def _limits_by_name(entry: Entry, names: set[str]) -> dict[str, KeyLimits]:
    """Return the limits by the key's name in lower case."""
    advice = f"{entry.origin}: key_limits takes lines of the form 'NAME: {{max_requests: 4, models: [MODEL]}}'"
    if not isinstance(entry.value, dict):
        raise SetupError(advice)
    limits = {}
    for name, given in entry.value.items():
        fields = given or {}
        if not name or not isinstance(fields, dict) or fields.keys() - field_types(KeyLimits):
            raise SetupError(advice)
        entries = {key: Entry(value, entry.origin) for key, value in fields.items() if value not in (None, "")}
        limits[str(name).lower()] = build(KeyLimits, entries)
    # This is no error, because the server would then keep a key that someone has just deleted from the file.
    if unknown := limits.keys() - {name.lower() for name in names}:
        logger.warning("%s: %d of the names in key_limits are not in key_names", entry.origin, len(unknown))
    return limits
