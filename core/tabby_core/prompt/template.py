"""Compiles and renders a chat template, with exactly the output that transformers gives."""

import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from jinja2 import TemplateSyntaxError

from tabby_core.api import JsonObject, SetupError
from tabby_core.prompt import images, sandbox
from tabby_core.syntax.verbatim_json import to_json

BUNDLED = {file.stem: file for file in (Path(__file__).parent / "templates").glob("*.jinja")}

_GIVEN_NAMES = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


class ChatTemplate:
    """A compiled chat template, which worker threads share."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], seconds: float = 10) -> None:
        self.source = source
        self._named_tokens = named_tokens
        self._seconds = seconds
        self.reserved_names = _GIVEN_NAMES | sandbox.GLOBAL_NAMES | set(named_tokens)  # a request cannot set these
        try:
            self._compiled, names = sandbox.compile_template(source)
        except TemplateSyntaxError as error:
            raise SetupError(
                "the chat template is not valid Jinja. Fix it, or set prompt_template to another template. "
                f"The error is at line {error.lineno}: {error.message}"
            ) from error
        self.variables = set(names - self.reserved_names)
        self._takes_functions = "functions" in names and "tools" not in names

    def render(
        self,
        messages: list[JsonObject],
        tools: list[JsonObject] | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Return the prompt. A template is a program, so this may raise any exception."""
        variables = {**(variables or {}), "tools": tools, "add_generation_prompt": add_generation_prompt}

        def render(messages: list[JsonObject]) -> str:
            shown = list(map(_with_text_part, messages)) if self._prints_only_parts else messages
            return self._render(shown, variables)

        # A template that knows image parts gets them. If its placeholders cannot be removed, the marks alone serve.
        if any(map(images.has_images, messages)) and (placeholder := self.image_placeholder):
            shown = [images.with_image_parts(one) if images.has_images(one) else one for one in messages]
            if prompt := images.without_placeholders(render(shown), placeholder):
                return prompt
        return render(messages)

    @cached_property
    def _prints_only_parts(self) -> bool:
        """Whether the template drops a message's content unless it is a list of parts, as some vision models' do."""
        return "Qtext" not in self._probe("Qtext") and "Qtext" in self._probe([_text_part("Qtext")])

    @cached_property
    def image_placeholder(self) -> str:
        """The text that the template prints for an image part, or "" if it knows no such part."""
        before, after = _text_part("Qbefore"), _text_part("Qafter")
        with_image = self._printed_between([before, {"type": "image"}, after])
        without_image = self._printed_between([before, after])
        return with_image if with_image.strip() and not without_image.strip() else ""

    def _printed_between(self, parts: list[JsonObject]) -> str:
        _, _, after_first = self._probe(parts).partition(parts[0]["text"])
        between, _, _ = after_first.rpartition(parts[-1]["text"])
        return between

    def _probe(self, content: str | list[JsonObject]) -> str:
        try:
            return self._render([{"role": "user", "content": content}], {"tools": None, "add_generation_prompt": True})
        except sandbox.TemplateTimeoutError:
            raise  # a timeout says nothing about what the template prints, and callers would cache the empty result
        except Exception:
            return ""

    def _render(self, messages: list[JsonObject], variables: Mapping[str, object]) -> str:
        sandbox.deadline.set(time.monotonic() + self._seconds)
        context: dict[str, object] = {"documents": None}
        if self._takes_functions:  # some early templates take the tools as JSON text, and need the date
            context["functions"] = to_json(variables["tools"] or [])
            context["datetime"] = time.strftime("%b %d %Y")
        return self._compiled.render({**context, **variables, **self._named_tokens}, messages=messages)


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _with_text_part(message: JsonObject) -> JsonObject:
    return message | {"content": [_text_part(message["content"])]} if isinstance(message["content"], str) else message
