"""Builds a fake model from a format's description, so that detection can be tested without a real chat template."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tabby_core.api import AddedToken, JsonObject, ModelFacts, ToolFormat
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.detection.format_choice import detect_format
from tabby_core.detection.ranking import best, rank_formats
from tabby_core.prompt.probe import Probe
from tabby_core.prompt.template import ChatTemplate
from tabby_core.syntax.literals import tags
from tabby_core.syntax.writer import WrittenCall, write_reply

_TEMPLATE = """\
{{ tools | tojson }}
{% for message in messages %}<turn:{{ message.role }}>
{{- reply(message) if message.role == 'assistant' else message.content }}<turn:end>
{% endfor %}{{ '<turn:assistant>' if add_generation_prompt }}"""


def detect_stand_in(native: ToolFormat, formats: Iterable[ToolFormat], *, prints_calls: bool) -> ToolFormat | None:
    """Return the one of `formats` that is detected in a fake model of the format `native`."""
    specimens = stand_in(native, prints_calls=prints_calls)
    return best(rank_formats(formats, specimens, specimens.facts))


@lru_cache(256)  # each format's tests need the fake models of all the others
def stand_in(native: ToolFormat, *, prints_calls: bool = True) -> Specimens:
    """Return a fake model whose tokenizer has the tags of `native`, and whose template may print its calls too."""

    def reply(message: JsonObject) -> str:
        content = str(message["content"] or "")
        if not prints_calls:
            return content
        calls = [
            WrittenCall(call["function"]["name"], call["function"]["arguments"], call["id"])
            for call in message.get("tool_calls", ())
        ]
        thought = str(message.get("reasoning_content", ""))
        reasoning = thought.join(native.reasoning) if thought and native.reasoning else ""
        if not calls:
            return reasoning + (content.join(native.answer) if native.answer else content)
        message_start = native.messages.start if native.messages else ""
        return reasoning + message_start + write_reply(native, content, calls)

    added = {tag: AddedToken(id_, special=True) for id_, tag in enumerate(tags(native))}
    facts = ModelFacts(
        added_tokens=added, named_tokens={"eos_token": "<turn:end>"}, architecture=next(iter(native.architectures), "")
    )
    functions: Any = {"reply": reply}  # the template receives this function in place of its named tokens
    return Specimens(Probe(ChatTemplate(_TEMPLATE, functions)), facts)


def detect_model(facts: ModelFacts, formats: Iterable[ToolFormat]) -> ToolFormat | None:
    """Return the one of `formats` that is detected in a real model, or None."""
    templates = facts.chat_templates
    source = templates.get("tool_use") or templates.get("default") or next(iter(templates.values()), "")
    specimens = Specimens(Probe(ChatTemplate(source, facts.named_tokens)), facts) if source else None
    installed = list(formats)
    detected = detect_format(installed, rank_formats(installed, specimens, facts), specimens).format
    return next((format_ for format_ in installed if detected and format_.name == detected.name), None)
