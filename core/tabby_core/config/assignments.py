"""Reads the `--set KEY=VALUE` flags into config entries.

A key is `SECTION.KEY`, `data_dir`, or a key of a model, which needs no section. Further dots lead into a mapping. The
key's type decides how the value is read, so `0123` stays text where text is wanted. A mistake in a config file may be
a mere warning, but here it is an error, because the user has just typed it and can correct it at once.
"""

from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from msgspec import UNSET, inspect

from tabby_core.api import SetupError
from tabby_core.config import tabbyapi
from tabby_core.config.entries import BOOLEANS, Entries, Entry, convert, means_default, options_of, overlay
from tabby_core.config.schema import SAMPLERS, TOP, ConfigSchema
from tabby_core.config.yaml_file import read_inline
from tabby_core.plugins.loading import Plugins
from tabby_core.runtime.spelling import suggestion

_TOP_KEYS = {"data_dir": str | None}
_MAPPINGS = (inspect.DictType, inspect.StructType, inspect.AnyType)


def read_assignments(assignments: Iterable[str], plugins: Plugins) -> dict[str, Entries]:
    """Return the entries by section, as `Configuration` takes its flags. Of two for one key, the later counts."""
    schema = ConfigSchema(plugins)
    flags: defaultdict[str, Entries] = defaultdict(dict)
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        origin = f"--set {name}"  # the value is left out, because it may be a secret
        path = [part.strip() for part in name.split(".")]
        if not equals or not all(path):
            raise SetupError(f"{origin:.80}: write KEY=VALUE, as in --set max_seq_len=8192")
        section, key, deeper = _split(path, schema)
        keys = _TOP_KEYS if section == TOP else schema.by_section.get(section, {})
        if key in keys:
            home = "model" if section in schema.model_sections else section
            entry = _entry(key, deeper, text, keys[key], origin)
            backend_types = [types[key] for types in schema.of_backends if key in types] if home == "model" else []
            _check(key, entry, backend_types or [keys[key]])
            flags[home] = overlay(flags[home], {key: entry})
        elif tabbyapi.is_known(section, key):  # a key of TabbyAPI's that has no effect here
            schema.known(section, {key: Entry(text, origin)})  # this warns, as it does of such a key in a file
        else:
            raise SetupError(f"{origin}: {_unknown(path, key, schema)}")
    return dict(flags)


def _split(path: list[str], schema: ConfigSchema) -> tuple[str, str, list[str]]:
    """Return the section, the key, and the keys below it. Only those below keep their letter case."""
    names = [part.lower().replace("-", "_") for part in path]
    first = names[0]
    if schema.has_section(first) and len(names) > 1:
        section, key = names[:2]
        if section == "sampling" and key not in schema.by_section.get(section, {}):
            return "model", "sampler_overrides", path[1:]  # TabbyAPI's overrides stand right in this section
        return section, key, path[2:]
    return (TOP if first in _TOP_KEYS else "model"), first, path[1:]


def _entry(key: str, deeper: list[str], text: str, type_: Any, origin: str) -> Entry:
    """Return the entry for one flag. For `key.a.b=1`, `deeper` is [a, b], and {a: {b: 1}} is merged into the key."""
    info = inspect.type_info(type_)
    for parent, name in pairwise([key, *deeper]):
        info = _type_below(info, parent, name, origin)
    # A blank value restores the key's default. That is None for a top key, and `UNSET` leaves it to a section's struct.
    if not text and not deeper:
        if key == "model_name":  # it has no default
            raise SetupError(f"{origin}: the name is blank")
        return Entry(None if key in _TOP_KEYS else UNSET, origin)
    value = _read(text, info, origin)
    for name in reversed(deeper):
        value = {name: value}
    return Entry(value, origin, is_partial=bool(deeper))


def _type_below(info: inspect.Type, parent: str, name: str, origin: str) -> inspect.Type:
    mapping_type = next((option for option in options_of(info) if isinstance(option, _MAPPINGS)), None)
    match mapping_type:
        case None:
            raise SetupError(f"{origin}: {parent} has no keys below it; write its whole value after '{parent}='")
        case inspect.DictType(value_type=value_type):
            return value_type
        case inspect.StructType(fields=fields):
            types = {field.encode_name: field.type for field in fields}
            if name not in types:
                raise SetupError(f"{origin}: {parent} has no key '{name}'{suggestion(name, types)}")
            return types[name]
    return inspect.AnyType()


def _read(text: str, info: inspect.Type, origin: str) -> Any:
    """Return the value that the text spells. Numbers and booleans of a known type are left for `convert` to read."""

    def may_be(*kinds: type) -> bool:
        return any(isinstance(option, kinds) for option in options_of(info))

    is_untyped = may_be(inspect.AnyType)
    word = text.lower()
    # Where text is allowed, `none` is a word like any other, as in tool_format=none.
    spells_null = word == "null" or (word == "none" and not may_be(inspect.StrType))
    if spells_null and may_be(inspect.NoneType):
        return None
    if is_untyped and word in BOOLEANS:
        return BOOLEANS[word]
    if text.startswith(("[", "{")) and may_be(inspect.CollectionType, *_MAPPINGS):
        try:
            return read_inline(text)
        except ValueError as error:
            if not is_untyped:  # a key of any type takes it as text instead
                raise SetupError(f"{origin}: this is not a valid list or mapping: {error}") from None
    elif may_be(inspect.CollectionType):
        return [item.strip() for item in text.split(",") if item.strip()]
    elif is_untyped:
        return _scalar(text)
    return text


def _scalar(text: str) -> Any:
    """Read a number, null or a quoted text as YAML does. Any other text stays as it is, with its `#` and `:`."""
    try:
        value = read_inline(text)
    except ValueError:
        return text
    is_whole = len(text.split()) < 2 and not text.startswith("#")  # YAML has dropped no part of it as a comment
    is_quoted = text.startswith(("'", '"')) and text[0] == text[-1]
    return value if is_quoted or (is_whole and isinstance(value, int | float | None)) else text


def _check(key: str, entry: Entry, types: list[Any]) -> None:
    """Raise unless the value has one of the types. Backends may give one key different types."""
    if entry.is_partial or means_default(key, entry):
        return
    errors = []
    for type_ in types:
        try:
            convert(key, entry, type_)
        except SetupError as error:
            errors.append(error)
    if len(errors) == len(types):
        raise errors[0]


def _unknown(path: list[str], key: str, schema: ConfigSchema) -> str:
    """Return the message for an unknown key. It suggests the same key in another section, or else the nearest one."""
    name = ".".join(path)
    if key == "models":
        return "list several models in config.yml; a model key with no section applies to them all"
    if len(path) == 1 and key in schema.by_section:
        return f"{key} is a section; write {key}.KEY=VALUE"
    full_names = _full_names(schema)
    spellings = full_names | {full_name: full_name for full_name in full_names.values()}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.75) or get_close_matches(key, spellings, n=1)
    nearest = full_names.get(key) or next(iter(close), None)
    return f"unknown key '{name}'" + (f"; did you mean '{spellings[nearest]}'?" if nearest else "")


def _full_names(schema: ConfigSchema) -> dict[str, str]:
    """Return how each key is written after `--set`, by its last part."""
    names = {sampler: f"sampler_overrides.{sampler}" for sampler in SAMPLERS}
    for section, keys in schema.by_section.items():
        if section not in schema.model_sections:
            names |= {key: f"{section}.{key}" for key in keys}
    return names | {key: key for key in (*_TOP_KEYS, *schema.by_section["model"])}
