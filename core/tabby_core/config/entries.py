"""Values that know where they were written, and their conversion to a struct's fields."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Struct, inspect, structs

from tabby_core.api import SetupError
from tabby_core.runtime.spelling import suggestion

StructT = TypeVar("StructT", bound=Struct)

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Entry(Struct, frozen=True):
    """The value of one key, with the place where it was set, so that an error can name that place."""

    value: Any  # `UNSET` stands for the key's default, whatever the sources before this one say
    origin: str  # a file and a line, a variable or a flag
    is_partial: bool = False  # the value is a mapping that adds to the one from the sources before this one


Entries = dict[str, Entry]


def overlay(*layers: Mapping[str, Entry]) -> Entries:
    """Return the entries of all layers. A later one replaces an earlier one, or is merged into it if it is partial."""
    merged: Entries = {}
    for layer in layers:
        for key, entry in layer.items():
            if entry.is_partial and (below := merged.get(key)):
                entry = Entry(_merged(below.value, entry.value), entry.origin, below.is_partial)
            merged[key] = entry
    return merged


def _merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _merged(below.get(key), value) for key, value in above.items()}
    return above


def means_default(key: str, entry: Entry) -> bool:
    """Return whether the entry counts as not set: a blank flag does, and so does TabbyAPI's `max_seq_len: -1`."""
    return entry.value is UNSET or (key == "max_seq_len" and str(entry.value) == "-1")


def build(shape: type[StructT], entries: Mapping[str, Entry]) -> StructT:
    """Convert the entries that are fields of this struct."""
    entries = {key: entry for key, entry in entries.items() if not means_default(key, entry)}
    values = {key: convert(key, entries[key], type_) for key, type_ in field_types(shape).items() if key in entries}
    try:
        return shape(**values)
    except (ValueError, TypeError) as error:
        # The struct's own check has failed. The error is placed at the first key that its message mentions.
        suspects = [key for key in values if key in str(error)] or list(values)
        origin = entries[suspects[0]].origin if suspects else f"the defaults of {shape.__module__}.{shape.__name__}"
        raise SetupError(f"{origin}: {error}") from None


def convert(key: str, entry: Entry, type_: Any) -> Any:
    """Return the entry's value as this type, or raise a `SetupError` that says where it was set and what is allowed."""
    info = inspect.type_info(type_)
    try:
        return msgspec.convert(_as_meant(entry.value, info), type_, strict=False)
    except msgspec.ValidationError:
        shown = "this value" if key.endswith("key") else f"{entry.value!r:.80}"  # an API key is a secret
        hint = suggestion(entry.value, _words(info), cutoff=0.6) if isinstance(entry.value, str) else ""
        raise SetupError(f"{entry.origin}: {key} cannot be {shown}; it takes {describe(info)}{hint}") from None


@cache
def field_types(shape: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in structs.fields(shape)}


def describe(info: inspect.Type) -> str:
    """Return the values of a type in words, such as "a whole number from 1", for an error message."""
    match info:
        case inspect.UnionType():
            return " or ".join(describe(option) for option in info.types if not isinstance(option, inspect.NoneType))
        case inspect.LiteralType():
            return " or ".join(map(str, info.values))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            bounds = {"from": info.ge, "above": info.gt, "up to": info.le, "below": info.lt}
            rules = bounds | {"divisible by": info.multiple_of}
            noun = "a whole number" if isinstance(info, inspect.IntType) else "a number"
            return " ".join([noun, *(f"{word} {number}" for word, number in rules.items() if number is not None)])
        case inspect.CollectionType():
            return f"a list, each item {describe(info.item_type)}"
        case inspect.DictType() | inspect.StructType():
            return "a mapping of keys to values"
        case inspect.StrType(pattern=str(pattern)):
            return f"text that matches {pattern}"
    return "text"


def options_of(info: inspect.Type) -> tuple[inspect.Type, ...]:
    return info.types if isinstance(info, inspect.UnionType) else (info,)


def _words(info: inspect.Type) -> list[str]:
    """Return the words that a value of this type may be."""
    words = []
    for option in options_of(info):
        if isinstance(option, inspect.LiteralType):
            words += [str(choice).lower() for choice in option.values]
        elif isinstance(option, inspect.BoolType):
            words += ["true", "false"]
    return words


def _as_meant(value: Any, info: inspect.Type) -> Any:
    """Read a value as people type it: `Yes`, `Auto`, a name that looks like a number, one item for a list."""
    options = options_of(info)
    kinds = {type(option) for option in options}
    word = value.strip().lower() if isinstance(value, str) else None
    for option in options:
        if isinstance(option, inspect.LiteralType) and word is not None:
            value = next((choice for choice in option.values if str(choice).lower() == word), value)
        if isinstance(option, inspect.CollectionType) and value is not None:
            items = value if isinstance(value, list) else [value]
            return [_as_meant(item, option.item_type) for item in items]
        if isinstance(option, inspect.DictType) and isinstance(value, dict):
            return {key: _as_meant(item, option.value_type) for key, item in value.items()}
    if word in BOOLEANS and (inspect.BoolType in kinds or inspect.AnyType in kinds):
        return BOOLEANS[word]
    takes_only_text = kinds <= {inspect.StrType, inspect.NoneType}
    if type(value) in (int, float) and takes_only_text:
        return str(value)
    return value
