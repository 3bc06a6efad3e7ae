"""Reads YAML, keeping the line of each key."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from tabby_core.api import SetupError
from tabby_core.config.entries import Entries, Entry

_ODD = r"[\u00a0\u2000-\u200b\u202f\u205f\u3000]"
_ODD_SPACE = re.compile(_ODD)
# Such a space counts as layout in the indentation, after a list's dash, around a key's colon, and before a comment.
_ODD_SPACES_IN_LAYOUT = re.compile(rf"^(?:[ -]|{_ODD})*{_ODD}|{_ODD}+(?=[:#])|(?<=:) *{_ODD}+", re.MULTILINE)


class _TextConstructor(RoundTripConstructor):
    """Reads numbers as text, because an API key may look like one, as 0123 and 1e10 do."""


for _tag in ("int", "float", "bool", "timestamp"):
    _TextConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _self, node: node.value)


def read_yaml(file: Path, *, as_text: bool = False) -> Any:
    """Return the file's document, or raise a `SetupError` that names the line. With `as_text`, numbers stay text."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
    try:
        document = _parse(data, as_text)
    except (YAMLError, ValueError) as error:
        _refuse_odd_spaces(file, data, document=None)
        if isinstance(error, MarkedYAMLError):
            line = (error.problem_mark or error.context_mark).line + 1
            raise SetupError(f"{file}, line {line}: this is not valid YAML: {error.problem or error.context}") from None
        raise SetupError(f"{file}: this is not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None
    _refuse_odd_spaces(file, data, document)
    return document


def _parse(data: bytes | str, as_text: bool = False) -> Any:
    yaml = YAML()
    if as_text:
        yaml.Constructor = _TextConstructor
    return yaml.load(data)


def _refuse_odd_spaces(file: Path, data: bytes, document: Any) -> None:
    """Raise if the file has other keys than it would have with ordinary spaces in place of look-alikes.

    Text that is copied from a web page often has no-break spaces. YAML takes them for letters, and would blame another
    line or ignore the key. `document` is what the file was parsed to, or None if that failed.
    """
    text = data.decode("utf-8-sig", errors="replace")
    # They are replaced one more at a time, to find the first that matters.
    for count, match in enumerate(_ODD_SPACES_IN_LAYOUT.finditer(text), 1):
        repaired = _ODD_SPACES_IN_LAYOUT.sub(lambda layout: _ODD_SPACE.sub(" ", layout[0]), text, count=count)
        try:
            matters = document is None or _keys_in(_parse(repaired)) != _keys_in(document)
        except (YAMLError, ValueError):
            matters = True
        if matters:
            character = _ODD_SPACE.findall(match[0])[0]
            name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
            line = text.count("\n", 0, match.start()) + 1
            raise SetupError(f"{file}, line {line}: YAML does not take a {name} for a space: retype it")


def _keys_in(node: Any) -> Any:
    if isinstance(node, dict):
        return [(str(key), _keys_in(value)) for key, value in node.items()]
    return list(map(_keys_in, node)) if isinstance(node, list) else None


def nodes_of(mapping: Any, file: Path, origin: str) -> Entries:
    """Return the keys of a mapping, in lower case, with their values still as YAML nodes."""
    if mapping is None:
        return {}
    if not isinstance(mapping, CommentedMap):
        raise SetupError(f"{origin}: expected keys and values, such as 'key: value', and found {plain(mapping)!r:.60}")
    entries: Entries = {}
    for key, value in mapping.items():
        place = (mapping.lc.data or {}).get(key)  # its line and column; a key from YAML's `<<` has none
        key_origin = f"{file}, line {place[0] + 1}" if place else origin
        name = str(key).strip().lower()
        if name in entries:
            raise SetupError(f"{key_origin}: {key} is given twice")
        entries[name] = Entry(value, key_origin)
    return entries


def entries_of(mapping: Any, file: Path, origin: str) -> Entries:
    """Return the keys of a mapping with plain values. A blank value means the default, so it is left out."""
    nodes = nodes_of(mapping, file, origin).items()
    return {key: Entry(plain(node.value), node.origin) for key, node in nodes if node.value not in (None, "")}


def plain(value: Any) -> Any:
    """Return a YAML node as built-in values, without ruamel's subclasses. Any other scalar, such as a date, is text."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bool | ScalarBoolean):
        return bool(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else str(value)


def read_variable(text: str) -> Any:
    """Return the value of an environment variable, which may spell a list or a mapping."""
    try:
        return read_inline(text) if text.lstrip().startswith(("[", "{")) else text
    except ValueError:
        return text


def read_inline(text: str) -> Any:
    """Return the value that a piece of YAML spells, or raise `ValueError` with the reason why it spells none."""
    try:
        return plain(_parse(text))
    except YAMLError as error:
        raise ValueError(getattr(error, "problem", None) or "it is not YAML") from None
