"""Converts a custom tool, and a past call of one, to the function that the model knows."""

import time
from typing import Literal

import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, JsonObject, Tool
from tabby_plugins.common.custom_tools.lark_pattern import lark_to_pattern
from tabby_plugins.common.custom_tools.lark_syntax import LarkError

INPUT_KEY = "input"  # the function's one parameter
_SECONDS_FOR_GRAMMARS = 2  # for all the custom tools of a request


class InputGrammar(Struct, kw_only=True):
    """The grammar that a custom tool's input must follow."""

    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTools:
    """Converts the custom tools of one request. Make and use it on one worker, as a grammar may take a while."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS_FOR_GRAMMARS

    def function(self, name: str, description: str, grammar: InputGrammar | None) -> Tool:
        """Return the function for a custom tool. With a grammar it is strict: the server enforces it or refuses."""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar is None:
            return Tool(name, description, _with_input(text))
        if grammar.syntax == "regex":
            # The whole input must match, so the pattern's own anchors give way to ones around all its alternatives.
            pattern = grammar.definition.removeprefix("^")
            pattern = pattern if pattern.endswith("\\$") else pattern.removesuffix("$")
            return Tool(name, description, _with_input(text | {"pattern": f"^(?:{pattern})$"}), strict=True)
        try:
            enforced = _with_input({"type": "string", "pattern": lark_to_pattern(grammar.definition, self._deadline)})
        except LarkError as error:
            message = f"tools: the Lark grammar of {name!r:.80} cannot be enforced: {error}"
            raise ApiError(message, param="tools", code="invalid_schema") from None
        # The prompt shows the model the grammar, and only the enforced schema has the long pattern.
        text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
        return Tool(name, description, _with_input(text), strict=True, enforced_parameters=enforced)


def as_arguments(text: str) -> str:
    """Return the JSON arguments of a call that has this input."""
    return msgspec.json.encode({INPUT_KEY: text}).decode()


def _with_input(text: JsonObject) -> JsonObject:
    return {"type": "object", "properties": {INPUT_KEY: text}, "required": [INPUT_KEY], "additionalProperties": False}
