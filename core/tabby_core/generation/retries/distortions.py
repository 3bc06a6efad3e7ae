"""Tells when the schema's mask would cut short or pad a value, which makes a call that looks right and is not.

A model under a mask follows its own value for as long as it may. At a `maxLength` it then closes the string, so a path
becomes the folder above it, and below a `minimum` it adds a digit, so 5 becomes 51.

Here, `own` is a value that the model wrote freely, in a call that was rejected. `chosen` is the value at the same place
in the call that it then wrote under the mask.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tabby_core.api import MaskedValue, Tool, ToolCall
from tabby_core.generation.retries.judging import Rejection
from tabby_core.prompt.hidden_rules import with_value
from tabby_core.syntax.grammar.branches import BOUNDS, COUNTS
from tabby_core.syntax.schema.types import Path
from tabby_core.syntax.schema.violations import Violation, path_text, violations

_MISSING = object()


def insisted_on(first: Sequence[Rejection], second: Sequence[Rejection]) -> tuple[Rejection, Violation] | None:
    """Return a mistake of both tries that a mask could only hide: a value of the wrong size, or the wrong tool."""
    earlier = {(one.call.name, violation.path, violation.keyword) for one in first for violation in one.violations}
    for rejection in second:
        for violation in rejection.violations:
            is_repeated = (rejection.call.name, violation.path, violation.keyword) in earlier
            if is_repeated and violation.keyword in (*BOUNDS, *COUNTS, "name"):
                return rejection, violation
    return None


def distorted(masked: ToolCall, tool: Tool, rejections: Sequence[Rejection]) -> tuple[Rejection, Violation] | None:
    """Return a value of the model's own tries that the masked call has cut short or padded."""
    arguments = json.loads(masked.arguments)
    for rejection in reversed([one for one in rejections if one.call.name == masked.name]):
        for violation in rejection.violations:
            if _distorts(_value_at(arguments, violation.path), violation, arguments, tool):
                return rejection, violation
        for path, own in _strings(rejection.arguments):
            chosen = _value_at(arguments, path)
            if isinstance(chosen, str) and own.startswith(chosen + '"'):  # the mask ended it at an inner quote
                return rejection, Violation(path, "syntax", own, "It has a quote that is not escaped.")
    return None


def masked_values(masked: ToolCall, rejections: Sequence[Rejection]) -> list[MaskedValue]:
    """Return the values at the places where the model's last try was wrong, or else all the arguments as one."""
    arguments = json.loads(masked.arguments)
    paths = [violation.path for one in rejections if one.call.name == masked.name for violation in one.violations]
    values = {path: _value_at(arguments, path) for path in paths}
    if not values or any(value is _MISSING for value in values.values()):
        values = {(): arguments}
    return [MaskedValue(masked.id, path_text(path), value) for path, value in values.items()]


def _distorts(chosen: Any, violation: Violation, arguments: Any, tool: Tool) -> bool:
    """Return whether `chosen` is only the invalid value cut short or padded. `arguments` are the masked call's."""
    own = violation.value
    if chosen is _MISSING or own is None or not violation.path or isinstance(own, dict):
        return False
    if violation.keyword in ("maxLength", "maxItems") and isinstance(chosen, str | list) and chosen:
        # A value that has no room for one more letter or item was ended by the mask, whatever it began as.
        longer = with_value(arguments, violation.path, chosen + chosen[-1:])  # type: ignore[operator]
        if any(one.keyword == violation.keyword for one in violations(longer, tool.parameters or {})):
            return True
    own_text, chosen_text = _as_text(own), _as_text(chosen)
    if violation.keyword == "syntax":
        return own_text.startswith(chosen_text)  # the model's own value is known only up to where it broke
    return own_text != chosen_text and (own_text.startswith(chosen_text) or chosen_text.startswith(own_text))


def _as_text(value: Any) -> str:
    """Return a value as the model wrote it, without what closes it."""
    return value if isinstance(value, str) else json.dumps(value).rstrip("]")


def _value_at(value: Any, path: Path) -> Any:
    for step in path:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and step in range(len(value))
        if not (is_key or is_index):
            return _MISSING
        value = value[step]
    return value


def _strings(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for step, item in members:
            yield from _strings(item, (*path, step))
