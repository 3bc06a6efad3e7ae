"""Finds out what a chat template can print and what it requires, by rendering sample conversations with it."""

from typing import Literal

from msgspec import Struct

from tabby_core.api import JsonObject, ToolFormat
from tabby_core.prompt.probe import (
    ANSWER,
    ARGUMENTS,
    CALLING,
    FOLLOW_UP,
    NAME,
    QUESTION,
    REASONING_FIELDS,
    RESULT,
    Probe,
    call,
    say,
)
from tabby_core.syntax.literals import block_opener

THINKING_PART = "part"  # a `reasoning_key` that means: put the reasoning in a content part of type "thinking"
REASONING_KEYS = (*REASONING_FIELDS, THINKING_PART)

_SYSTEM = say("system", "Qsystem")
_LATE_SYSTEM = say("system", "Qreminder")
_SECOND_ANSWER = say("assistant", "Qmore")
_NAMED_RESULT = RESULT | {"name": NAME}
_PADDED = " \nQpadded\n "
_DEFINITIONS = {"$defs": {"Place": {"type": "object", "properties": {"Qfield": {"type": "string"}}}}}
_REFERENCE = {"$ref": "#/$defs/Place"}
_REFERENCE_IN_PROPERTY: JsonObject = {"type": "object", "properties": {"at": _REFERENCE}}


class Traits(Struct, frozen=True, kw_only=True):
    """What one template can print, and what it requires. By default it takes only alternating turns of plain text."""

    no_tools: list[JsonObject] | None = None  # the value of `tools` for a request without tools
    lists_tools: bool = False
    tools_need_system: bool = False  # it lists tools only if there is a system message
    prints_definitions: bool = True  # it prints the target of a property's `$ref`
    prints_root_definition: bool = True  # it prints the target of a `$ref` at the schema's root
    prints_calls: bool = False
    prints_parallel_calls: bool = False
    prints_text_beside_calls: bool = False
    prints_results: bool = False
    names_results: bool = False  # it prints the tool's name with a result
    wants_results_in_lists: bool = False
    blank_beside_calls: str | None = ""  # the content of a turn that has only calls

    takes_system: bool = False
    takes_late_system: bool = False  # it prints a later system message where it stands
    # How to pass a system message that follows a tool's result, so that the prompt before it does not change: as a
    # system message, as a user message, or at the end of the result.
    note_after_result: Literal["system", "user", "result"] = "user"
    takes_developer: bool = False
    takes_repeated_roles: bool = False
    takes_user_after_calls: bool = False
    takes_no_user_first: bool = False  # the conversation need not begin with a user message
    blank_reply: str = "..."  # the shortest text that it accepts from the assistant

    reasoning_key: str | None = None  # the key of a message under which it expects reasoning
    blank_reasoning: JsonObject = {}  # the field that it requires of a turn without reasoning
    exact_reasoning: bool = False  # it prints reasoning as given, with no whitespace added or trimmed
    exact_content: bool = False  # the same, for content before a call


def find_traits(probe: Probe, format_: ToolFormat | None, tags: tuple[str, str] | None, thinking: JsonObject) -> Traits:
    """Probe a template. `tags` are its reasoning tags, and `thinking` holds the variables that turn reasoning on."""
    keeps = probe.keeps
    lists_tools = probe.lists_tools()
    prints_calls = bool(probe.written_call())
    keeps_result = keeps(QUESTION, CALLING, RESULT) or keeps(QUESTION, CALLING, _NAMED_RESULT)
    prints_results = keeps_result and (lists_tools or prints_calls)
    prompt_without_name = probe.render(QUESTION, CALLING, RESULT)
    prompt_with_name = probe.render(QUESTION, CALLING, _NAMED_RESULT)
    # A call and its result, or else the nearest exchange that the template can print.
    exchange = (CALLING, _NAMED_RESULT) if prints_calls and prints_results else (ANSWER, FOLLOW_UP)

    printed_keys = (key for key in REASONING_KEYS if _PADDED.strip() in _with_reasoning(probe, key, thinking))
    reasoning_key = next(printed_keys, None)
    reasoning_prompt = _with_reasoning(probe, reasoning_key, thinking) if reasoning_key else ""
    around_reasoning = (format_.messages.body, format_.messages.end) if format_ and format_.messages else tags
    talking = CALLING | {"content": "Qremark"}
    thinking_aloud = add_reasoning(talking, reasoning_key, "Qthought") if reasoning_key else talking
    keeps_remark = keeps(QUESTION, talking, _NAMED_RESULT, ANSWER, FOLLOW_UP)
    before_result, _, _ = probe.render(QUESTION, thinking_aloud, _NAMED_RESULT).partition(RESULT["content"])
    two_calls = CALLING | {"tool_calls": [call(), call(ARGUMENTS | {"city": "Qsecond"}, "probe0002")]}
    takes_late_system = _takes_late_system(probe, exchange)
    takes_user_after_result = keeps(QUESTION, CALLING, _NAMED_RESULT, FOLLOW_UP)

    def only_grows(note: JsonObject) -> bool:
        """Return whether adding this message after a result leaves the prompt before it unchanged."""
        messages = (_SYSTEM, QUESTION, thinking_aloud, _NAMED_RESULT)
        before, result, _ = probe.render(*messages, variables=thinking).partition(RESULT["content"])
        noted = probe.render(*messages, note, variables=thinking)
        return noted.startswith(before + result) and note["content"] in noted

    note_after_result: Literal["system", "user", "result"] = "result"
    if takes_late_system and (not prints_results or only_grows(_LATE_SYSTEM)):
        note_after_result = "system"
    elif not prints_results or only_grows(say("user", _LATE_SYSTEM["content"])):
        note_after_result = "user"

    return Traits(
        no_tools=probe.no_tools,
        lists_tools=lists_tools,
        tools_need_system=probe.needs_system,
        wants_results_in_lists=probe.wants_results_in_lists,
        blank_beside_calls=probe.blank_beside_calls,
        prints_definitions=not lists_tools or probe.shows(_REFERENCE_IN_PROPERTY | _DEFINITIONS, "Qfield"),
        prints_root_definition=not lists_tools or probe.shows(_REFERENCE | _DEFINITIONS, "Qfield"),
        prints_calls=prints_calls,
        prints_parallel_calls="Qsecond" in probe.render(QUESTION, two_calls, _NAMED_RESULT),
        prints_text_beside_calls=keeps_remark and "Qremark" in before_result,
        prints_results=prints_results,
        # The name must lengthen the prompt, because some templates would print it in place of the role.
        names_results=len(prompt_with_name) >= len(prompt_without_name) + len(NAME),
        takes_system=keeps(_SYSTEM, QUESTION) and keeps(_SYSTEM, QUESTION, *exchange),
        takes_late_system=takes_late_system,
        note_after_result=note_after_result,
        takes_developer="developer" in probe.template.source and keeps(say("developer", "Qrules"), QUESTION),
        takes_repeated_roles=keeps(QUESTION, FOLLOW_UP) and keeps(QUESTION, ANSWER, _SECOND_ANSWER, FOLLOW_UP),
        takes_user_after_calls=takes_user_after_result and keeps(QUESTION, CALLING, FOLLOW_UP),
        takes_no_user_first=keeps(ANSWER, QUESTION) and keeps(_SYSTEM, ANSWER, QUESTION) and keeps(_SYSTEM),
        blank_reply=next((text for text in ("", " ") if keeps(QUESTION, say("assistant", text), FOLLOW_UP)), "..."),
        reasoning_key=reasoning_key,
        blank_reasoning=probe.blank_reasoning,
        exact_reasoning=around_reasoning is not None and _PADDED.join(around_reasoning) in reasoning_prompt,
        exact_content=_prints_exact_content(probe, format_, tags),
    )


def _takes_late_system(probe: Probe, exchange: tuple[JsonObject, JsonObject]) -> bool:
    """Return whether a later system message is printed where it stands. `exchange` is two turns that are printed."""
    conversations = (
        (_SYSTEM, _LATE_SYSTEM, QUESTION),
        (QUESTION, _LATE_SYSTEM, ANSWER, FOLLOW_UP),
        (QUESTION, ANSWER, _LATE_SYSTEM, FOLLOW_UP),
        (_SYSTEM, QUESTION, *exchange, _LATE_SYSTEM),
    )
    if not all(probe.keeps(*messages) for messages in conversations):
        return False
    # Some templates move every system message to the top.
    _, _, after_answer = probe.render(QUESTION, ANSWER, _LATE_SYSTEM, FOLLOW_UP).partition(ANSWER["content"])
    return _LATE_SYSTEM["content"] in after_answer


def _prints_exact_content(probe: Probe, format_: ToolFormat | None, tags: tuple[str, str] | None) -> bool:
    if format_ is None or format_.at_start:  # there is no opening marker to look for
        return False
    before, _, after = probe.render(QUESTION, CALLING | {"content": _PADDED}, _NAMED_RESULT).partition(_PADDED)
    if tags is not None:
        _, closer = tags
        if before[-1:].isspace() and before.rstrip().endswith(closer):  # it adds whitespace after the reasoning
            return False
    return after.startswith(block_opener(format_))


def add_reasoning(message: JsonObject, key: str, reasoning: str) -> JsonObject:
    if key != THINKING_PART:
        return message | {key: reasoning}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def _with_reasoning(probe: Probe, key: str, variables: JsonObject) -> str:
    """Return the prompt for a call that has `_PADDED` as its reasoning under this key."""
    prompt = probe.render(QUESTION, add_reasoning(CALLING, key, _PADDED), RESULT, variables=variables)
    # A template that does not support content parts may print the list itself, which does not count.
    return "" if "'thinking'" in prompt or '"thinking"' in prompt else prompt
