"""A chat template, which renders byte for byte as it does in transformers."""

import time
from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError, nodes

from tabby_core.api import JsonObject, SetupError
from tabby_core.prompt import sandbox
from tabby_core.syntax.verbatim_json import to_json

BUNDLED = {file.stem: file for file in (Path(__file__).parent / "templates").glob("*.jinja")}

_GIVEN_NAMES = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], seconds: float = 10) -> None:
        self.source = source
        self._named_tokens = named_tokens
        self._seconds = seconds
        self.reserved_names = _GIVEN_NAMES | sandbox.GLOBAL_NAMES | set(named_tokens)
        try:
            tree = sandbox.parse(source)
            names = {name.name for name in tree.find_all(nodes.Name)}
            self.variables = names - self.reserved_names
            self._takes_functions = "functions" in names and "tools" not in names
            self._compiled = sandbox.compile_template(tree)
        except TemplateSyntaxError as error:
            raise SetupError(f"the chat template is not valid, at its line {error.lineno}: {error.message}") from error

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """A template is a program, so this may raise anything."""
        sandbox.deadline.set(time.monotonic() + self._seconds)
        # The oldest templates for tools take them as JSON text, and the time as a variable.
        older = (
            {"functions": to_json(tools or []), "datetime": time.strftime("%b %d %Y")} if self._takes_functions else {}
        )
        return self._compiled.render(
            {"documents": None, **older, **(variables or {}), **self._named_tokens},
            messages=messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
        )
