"""Creates api_tokens.yml, and adds, limits and revokes its keys. The file keeps its comments, and is written whole."""

import io
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.tokens import CommentToken

from tabby_core.api import SetupError
from tabby_core.config.yaml_file import read_yaml
from tabby_core.http.keys.file import FORMAT_VERSION, LEVELS, VERSION_WITHOUT_LIMITS, Key, read_keys
from tabby_core.runtime.request_context import KeyLimits

_NAME = re.compile(r"\w[\w.@-]{0,63}")
_SECONDS_FOR_LOCK = 5
# YAML attaches the comments that follow an item to that item, so deleting the item would delete them. A revoked item
# gets this value instead, and its line is dropped from the text.
_REVOKED = "revoked-" + secrets.token_hex(8)


def create_keys_file(file: Path) -> list[Key]:
    """Write a file with one key of each level, and return those keys. If the file exists, do nothing."""
    if file.exists():
        return []
    with _replacing(file) as stream:
        if file.exists():  # another process was quicker
            stream.write(file.read_text())
            return []
        keys = {level: Key(_new_secret(), access) for level, access in LEVELS.items()}
        stream.writelines(f"{level}: {key.secret}\n" for level, key in keys.items())
    return list(keys.values())


def add_key(file: Path, name: str, *, is_admin: bool = False, limits: KeyLimits | None = None) -> Key:
    if not _NAME.fullmatch(name):
        raise SetupError(f"{name!r:.80} cannot be a key's name: use up to 64 letters, digits and . _ @ -")
    level = "admin_key" if is_admin else "api_key"
    key = Key(_new_secret(), LEVELS[level], name, limits or KeyLimits())
    with _editing(file) as (document, keys):
        if _keys_named(keys, name):
            raise SetupError(f"{file} has a key named '{name}' already; revoke it first, or choose another name")
        _add_secret(document, _spelling(document, level), key.secret)
        document.setdefault(_spelling(document, "format_version"), VERSION_WITHOUT_LIMITS)
        names_section = _spelling(document, "key_names")
        document[names_section] = document.get(names_section) or CommentedMap()
        document[names_section][name] = key.secret
        _set_limits(document, name, key.limits)
    return key


def limit_key(file: Path, name: str, limits: KeyLimits) -> None:
    """Replace the limits of a named key."""
    with _editing(file) as (document, keys):
        if not (named := _keys_named(keys, name)):
            raise SetupError(f"{file} has no key with that name; `tabby-core keys list` shows them")
        _set_limits(document, named[0].name, limits)


def revoke_key(file: Path, wanted: str) -> Key:
    """Remove the key that has this name, this id as `Key.short_id` gives it, or this text."""
    with _editing(file) as (document, keys):
        by_name = _keys_named(keys, wanted)
        by_exact_name = [key for key in by_name if key.name == wanted]
        matches = by_exact_name or by_name or [key for key in keys if wanted in (key.short_id, key.secret)]
        if not matches:  # `wanted` is not shown, since it may be a mistyped key
            raise SetupError(f"{file} has no key with that name or id; `tabby-core keys list` shows them")
        revoked = matches[0]
        for section in (*LEVELS, "key_names"):
            _remove(document, _spelling(document, section), revoked.secret)
        # Limits go by the name in lower case, so they stay while another key has that name.
        if len(_keys_named(keys, revoked.name)) == 1:
            _set_limits(document, revoked.name, KeyLimits())
    return revoked


def _keys_named(keys: list[Key], name: str) -> list[Key]:
    return [key for key in keys if key.name and key.name.lower() == name.lower()]


def _add_secret(document: CommentedMap, level: str, secret: str) -> None:
    """Add a key to a level, which may have a list, a single key or nothing."""
    present = document.get(level)
    if isinstance(present, CommentedSeq):
        _append(present, secret)
    elif present:
        document[level] = _in_one_line([present, secret])
    else:
        document[level] = secret


def _set_limits(document: CommentedMap, name: str, limits: KeyLimits) -> None:
    """Write the limits of this name on one line, or remove that line if there are none."""
    section = _spelling(document, "key_limits")
    limits_by_name = document.get(section) or CommentedMap()
    spelled = _spelling(limits_by_name, name.lower())
    if line := CommentedMap(msgspec.to_builtins(limits)):
        line.fa.set_flow_style()
        limits_by_name[spelled if spelled in limits_by_name else name] = line
        document[section] = limits_by_name
    elif spelled in limits_by_name:
        _drop(limits_by_name, spelled)


def _new_secret() -> str:
    return "k" + secrets.token_hex(16)  # the letter keeps YAML from reading a number


def _spelling(mapping: CommentedMap, name: str) -> str:
    """Return a mapping's key as the file spells it, since letter case does not count."""
    return next((key for key in mapping if str(key).strip().lower() == name), name)


def _in_one_line(items: list[str]) -> CommentedSeq:
    """Return a list that is written in brackets, so that a comment at the end of the line stays where it is."""
    listed = CommentedSeq(items)
    listed.fa.set_flow_style()
    return listed


def _append(listed: CommentedSeq, secret: str) -> None:
    """Append a key. Comment lines after the list's last item are about what follows, so they go after the new one."""
    comments = listed.ca.items.get(len(listed) - 1)
    listed.append(secret)
    comment_after = comments[0] if comments else None  # ruamel has four slots for an item's comments
    if comment_after and not listed.fa.flow_style():
        same_line, _, following_lines = comment_after.value.partition("\n")
        comment_after.value = same_line + "\n"
        listed.ca.items[len(listed) - 1] = [CommentToken("\n" + following_lines, CommentMark(0)), None, None, None]


def _remove(document: CommentedMap, level: str, secret: str) -> None:
    """Remove a key from one top-level entry, which may be a list, a map of names, or a single key."""
    node = document.get(level)
    if isinstance(node, CommentedSeq | CommentedMap):
        entries = node.items() if isinstance(node, CommentedMap) else enumerate(node)
        for place in reversed([place for place, text in entries if str(text).strip() == secret]):
            _drop(node, place)
        if level.lower() == "admin_key" and len(node) == 1 and node.fa.flow_style():
            document[level] = node[0]  # TabbyAPI takes no list here
    elif node and node.strip() == secret:
        document[level] = _in_one_line([])


def _drop(node: CommentedSeq | CommentedMap, place: Any) -> None:
    if node.fa.flow_style():
        del node[place]
    else:
        node[place] = _REVOKED


@contextmanager
def _editing(file: Path) -> Iterator[tuple[CommentedMap, list[Key]]]:
    """Give the file's document and its keys, and write the document back, with its version, when the block ends."""
    with _replacing(file) as stream:
        keys = read_keys(file)
        document = read_yaml(file, as_text=True)
        yield document, keys
        limits_by_name = document.get(_spelling(document, "key_limits")) or {}
        version_entry = _spelling(document, "format_version")
        if any(limits != _REVOKED for limits in limits_by_name.values()):
            document[version_entry] = FORMAT_VERSION
        elif version_entry in document:
            document[version_entry] = VERSION_WITHOUT_LIMITS
        stream.write(_text_without_revoked(document))


def _text_without_revoked(document: CommentedMap) -> str:
    yaml = YAML()
    yaml.width = 2**20  # so that no line is folded
    yaml.indent(mapping=2, sequence=4, offset=2)
    dumped = io.StringIO()
    yaml.dump(document, dumped)
    text = "".join(line for line in dumped.getvalue().splitlines(keepends=True) if _REVOKED not in line)
    # A list that has lost its last line must still read as a list.
    for level in LEVELS:
        listed = document.get(_spelling(document, level))
        if isinstance(listed, CommentedSeq) and set(listed) == {_REVOKED}:
            text = re.sub(rf"(?im)^([\"']?{level}[\"']? *:)", r"\1 []", text, count=1)
    return text


@contextmanager
def _replacing(file: Path) -> Iterator[TextIO]:
    """Give a new file that only its owner can read, and put it in the place of `file` when the block ends.

    The new file is also the lock, as in Git. Without one, an edit could bring back a key that another had revoked.
    """
    file = file.resolve()  # a link to the file stays a link
    new = file.with_name(file.name + ".lock")
    try:
        stream = _open_when_free(new)
        try:
            with stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if file.exists() and hasattr(os, "chown"):
                with suppress(PermissionError):  # after an edit by root, the server's user must still read the file
                    os.chown(new, file.stat().st_uid, file.stat().st_gid)
            new.replace(file)
        except BaseException:
            new.unlink()
            raise
    except OSError as error:
        raise SetupError(f"cannot {'write' if file.exists() else 'create'} {file}: {error.strerror}") from None


def _open_when_free(lock: Path) -> TextIO:
    deadline = time.monotonic() + _SECONDS_FOR_LOCK
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            return open(lock, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600))
        time.sleep(0.02)
    raise SetupError(f"{lock} exists, so another command is changing the keys; if none is, delete that file")
