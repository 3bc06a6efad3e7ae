"""Writes a `ToolFormat` as readable Python source, leaving out the fields that have their defaults."""

import dataclasses
import json
from typing import Any

from tabby_core.api import JSON, PYTHON, Call, Maybe, ToolFormat

_WIDTH = 100
_CONSTANTS = {JSON: "JSON", PYTHON: "PYTHON"}


class Source:
    """The source of one format: `text` is the expression, and `imports` lists the names in `tabby_core.api` it uses."""

    def __init__(self, format_: ToolFormat) -> None:
        self._names: set[str] = set()
        self.text = self._expression(format_, indent="", taken=0)
        self.imports = sorted(self._names, key=lambda name: (not name.isupper(), name))

    def _expression(self, value: Any, indent: str, taken: int) -> str:
        """Return the source of a value, on one line if it fits. `taken` is the width of the text before it there."""
        if isinstance(value, str):
            return string_literal(value)
        for constant, constant_name in _CONSTANTS.items():
            if constant == value:
                self._names.add(constant_name)
                return constant_name
        if isinstance(value, tuple):
            name = ""  # a tuple is written as a call with no name and no labels
            arguments = [("", item) for item in value]
        elif dataclasses.is_dataclass(value):
            name = type(value).__name__
            arguments = _arguments(value)
            self._names.add(name)
        else:
            return repr(value)
        inner = indent + "    "
        items = [label + self._expression(item, inner, taken=len(inner + label)) for label, item in arguments]
        comma = "," if isinstance(value, tuple) and len(items) == 1 else ""
        line = f"{name}({', '.join(items)}{comma})"
        if taken + len(line) < _WIDTH and "\n" not in line:
            return line
        return f"{name}(\n" + "".join(f"{inner}{item},\n" for item in items) + f"{indent})"


def string_literal(text: str) -> str:
    return repr(text) if '"' in text else json.dumps(text, ensure_ascii=False)


def _arguments(value: Any) -> list[tuple[str, Any]]:
    """Return the arguments that would make this dataclass, each with its label: `name=`, or none if positional."""
    if isinstance(value, Call):  # it and `Maybe` take their parts as positional arguments
        return [("", part) for part in (*value.head, value.body, *value.tail)]
    if isinstance(value, Maybe):
        parts: list[tuple[str, Any]] = [("", part) for part in value.parts]
        return parts if value.written else [*parts, ("written=", False)]
    arguments = []
    for field in dataclasses.fields(value):
        given = getattr(value, field.name)
        if given not in (field.default, {}):
            is_positional = isinstance(value, ToolFormat) and field.name == "name"
            arguments.append(("" if is_positional else f"{field.name}=", given))
    return arguments
