"""Fits a JSON Schema to llama-server's converter to GBNF, which fails as a whole on one keyword that it cannot take.

Such a keyword is left out, which loosens only its own value. In a strict schema it is refused by name.
"""

import re
from typing import Any

from tabby_core.api import ApiError, JsonObject

_ANY_VALUE = {"type": ["object", "array", "string", "number", "boolean", "null"]}  # the converter reads {} as an object
_LONGEST_PATTERN = 60_000
_MAX_REPEATS = 1000  # llama-server's grammars cannot repeat anything 2,000 times
_COUNTS = frozenset({"minLength", "maxLength", "minItems", "maxItems"})
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_IGNORED = frozenset(
    {"multipleOf", "uniqueItems", "contains", "not", "if", "then", "else", "propertyNames", "patternProperties"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
)
_NOTES = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "$defs", "definitions"})
_HOLD_SCHEMAS = frozenset({"items", "prefixItems", "anyOf", "oneOf", "allOf"})

_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])+\]|\(\?:?|[*+?]\??|\{\d+(?:,\d*)?\}\??|.", re.DOTALL)
_CLASS_MEMBER = re.compile(r"(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_SHORTHANDS = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}
_NEED_JSON_ESCAPES = r"\x00-\x1F\x22\x5C"  # the converter puts a pattern's match between quotes without escaping it


def fit_schema(schema: Any, *, strict: bool) -> Any:
    """Return the schema without the keywords that llama-server cannot enforce. With `strict`, refuse those."""
    if isinstance(schema, list):
        return [fit_schema(item, strict=strict) for item in schema]
    if not isinstance(schema, dict):
        return _ANY_VALUE if schema is True else schema
    fitted: JsonObject = {}
    for keyword, given in schema.items():
        if keyword in _NOTES:
            continue
        value = _fit_pattern(given) if keyword == "pattern" and isinstance(given, str) else given
        if not _is_enforced(keyword, value, schema):
            if strict:
                raise ApiError(f"This model's remote engine (llama-server) cannot enforce the schema's {keyword}.")
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            fitted[keyword] = {name: fit_schema(item, strict=strict) for name, item in value.items()}
        elif keyword in _HOLD_SCHEMAS or (keyword == "additionalProperties" and isinstance(value, dict)):
            fitted[keyword] = fit_schema(value, strict=strict)
        else:
            fitted[keyword] = value
    return fitted or _ANY_VALUE


def _is_enforced(keyword: str, value: Any, schema: JsonObject) -> bool:
    """Return whether the converter enforces a keyword. It takes bounds only on integers, and only local references."""
    if keyword in _COUNTS:
        return isinstance(value, int) and value <= _MAX_REPEATS
    if keyword in _BOUNDS:
        return schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
    if keyword == "pattern":
        return isinstance(value, str)
    if keyword == "$ref":
        return isinstance(value, str) and value.startswith("#/")
    return keyword not in _IGNORED or (keyword, value) == ("uniqueItems", False)  # the latter demands nothing


def _fit_pattern(pattern: str) -> str | None:
    """Return a pattern that the converter reads rightly and that matches no more than the given one, or None."""
    if not (pattern.startswith("^") and pattern.endswith("$")) or len(pattern) > _LONGEST_PATTERN:
        return None  # the converter takes only patterns that are anchored at both ends
    try:
        # Each unclosed bracket costs a search to the end. The scan is lazy, so it ends when the first one is refused.
        parts = [_fit_part(match[0]) for match in _PATTERN_PART.finditer(pattern[1:-1])]
        # Only the structure is checked here, because compiling a wide class takes milliseconds.
        without_classes = "".join("a" if part[0] == "[" else part for part in parts)
        re.compile(f"^{without_classes}")
    except (ValueError, re.error, RecursionError):
        return None
    return f"^{''.join(parts)}$"


def _fit_part(part: str) -> str:
    """Rewrite a parenthesis, a bar, a repeat, a class or a character for the converter, or raise `ValueError`."""
    if part in ("(", "(?:", ")", "|"):
        return part.removesuffix("?:")
    # These are a look-around or a flag, an anchor in the middle, and the start of something that has no end.
    if part in ("(?", "^", "$", "[", "{", "\\"):
        raise ValueError(part)
    if part[0] in "*+?{":
        if any(int(count) > _MAX_REPEATS for count in re.findall(r"\d+", part)):
            raise ValueError(part)
        return part if part == "?" else part.removesuffix("?")  # a lazy repeat matches the same strings
    if part == ".":
        return f"[^{_NEED_JSON_ESCAPES}]"
    if part.startswith("[^"):
        return f"[^{_NEED_JSON_ESCAPES}{_members(part[2:-1], negated=True)}]"
    if part.isascii() and part.isalnum():  # Others become a class, or "é+" would repeat only the last byte.
        return part
    inside = part[1:-1] if part[0] == "[" else part
    return f"[{_members(inside, negated=False)}]"


def _members(text: str, *, negated: bool) -> str:
    """Return the inside of a character class as ranges of code points, since GBNF lacks most shorthands and escapes."""
    members = []
    for first, last in _CLASS_MEMBER.findall(text):
        if first in _SHORTHANDS and not last:
            members.append(_SHORTHANDS[first])
            continue
        low = _code_point(first)
        high = _code_point(last) if last else low
        if low > high:
            raise ValueError(text)
        # JSON must escape control characters, quotes and backslashes, and the converter would write them bare.
        if not negated and (low < 0x20 or low <= ord('"') <= high or low <= ord("\\") <= high):
            raise ValueError(text)
        members.append(f"\\U{low:08X}-\\U{high:08X}")
    return "".join(members)


def _code_point(character: str) -> int:
    """Return the code point of a character that may be escaped. Raise `ValueError` for an escaped letter or digit."""
    literal = character[-1]
    if character.startswith("\\") and literal.isalnum():
        raise ValueError(character)
    return ord(literal)
