"""Compares two sets of arguments for a call, where a client may have added or removed the schema's defaults."""

from typing import Any

from tabby_core.api import JsonObject
from tabby_core.syntax.schema.types import as_dict, is_same_value, parts_of


def differ_only_in_defaults(first: JsonObject, second: JsonObject, schema: JsonObject) -> bool:
    """Return whether the two are equal, apart from keys that only one has and that hold their default value."""

    def parts(schemas: list[Any]) -> list[JsonObject]:
        return [part for one in schemas for part in parts_of(one, schema)]

    def is_default(value: Any, schemas: list[Any]) -> bool:
        defaults = [part["default"] for part in parts(schemas) if "default" in part] or [None]  # null if it has none
        return any(is_same_value(value, default) for default in defaults)

    def agree(one: Any, other: Any, schemas: list[Any]) -> bool:
        if is_same_value(one, other):
            return True
        if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            item_schemas = [part.get("items") for part in parts(schemas)]
            return all(agree(item, other_item, item_schemas) for item, other_item in zip(one, other, strict=True))
        if not (isinstance(one, dict) and isinstance(other, dict)):
            return False
        for key, value in (one | other).items():
            own = [as_dict(part.get("properties")).get(key) for part in parts(schemas)]
            is_in_both = key in one and key in other
            if not (agree(one[key], other[key], own) if is_in_both else is_default(value, own)):
                return False
        return True

    return agree(first, second, [schema])
