"""Has a chat template print sample calls, and tests whether a format parses them back to their arguments.

Here, a preamble is text that comes before the calls of a reply, such as a remark on what they are for.
"""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tabby_core.api import JsonObject, ModelFacts, Reply, Tool, ToolFormat
from tabby_core.detection.derive.atoms import first_literal
from tabby_core.detection.derive.framing import find_framing
from tabby_core.detection.derive.replies import Replies
from tabby_core.detection.derive.stated import stated_reasoning
from tabby_core.prompt import probe as sample
from tabby_core.prompt.probe import ANSWER, CALLING, NAME, Probe
from tabby_core.syntax.parser.reply import ParseOptions, Parser
from tabby_core.syntax.schema.types import type_of

IDS = ("probe0001", "probe0002")
# The keys are in alphabetical order, because some templates sort them. A string comes last, so that the end of the
# arguments is easy to find.
PLAIN: JsonObject = {"Qa": "Qfirst", "Qb": 731, "Qc": True, "Qd": "Qlast"}
NESTED: JsonObject = {"Qa": {"Qe": ["Qone", "Qtwo"], "Qf": {"Qg": 1.5}}, "Qb": [], "Qd": "Qlast"}
AWKWARD: JsonObject = {"Qa": 'if a < b:\n    say("42")', "Qb": "007", "Qd": "Qlast"}
_OTHER_TYPES: JsonObject = {"Qa": None, "Qb": -2.5, "Qc": False, "Qd": "Qlast"}
_REMARK = "Qremark"


class Specimens:
    """Sample calls as one template prints them, with the rest of their turns removed. Only one thread uses it."""

    def __init__(self, probe: Probe, facts: ModelFacts) -> None:
        stop_tokens = [token for token, entry in facts.added_tokens.items() if entry.id in facts.stop_token_ids]
        if eos_token := facts.named_tokens.get("eos_token"):
            stop_tokens.append(eos_token)
        self.probe = probe
        self.facts = facts
        self.first_call = probe.written_call()  # with the markup around it; empty if the template prints no calls
        self.framing = find_framing(probe, stop_tokens, stated_reasoning(facts.response_template))
        self._replies = Replies(probe, [*stop_tokens, *self.framing.stop_tokens], variables={})
        self.prompt_end = self._replies.prompt_end
        self._printed: dict[str, str] = {}
        self.preamble_markup: tuple[str, ...] = ()  # markers that appear only around text before calls
        self.lead = ""  # what stands between such text and the first call
        self._empty_preamble = ""  # the tags of that text, if the template prints them even without it
        self._find_preamble()

    def calls(self, *arguments: JsonObject) -> str:
        """Return the block of calls alone, with one call for each of these arguments."""
        key = repr(arguments)
        if key not in self._printed:
            calls = [sample.call(given, id_) for given, id_ in zip(arguments, IDS, strict=False)]
            reply = self._replies.of(CALLING | {"tool_calls": calls})
            block = self._skip_empty_reasoning(reply).removeprefix(self._empty_preamble)
            for marker in reversed(self.framing.markup):  # markup that ends every reply
                block = block.rstrip().removesuffix(marker)
            self._printed[key] = block.strip()
        return self._printed[key]

    @property
    def prints_calls(self) -> bool:
        """Whether the template prints anything for a past call, even if it leaves out the values."""
        turn = self.calls(PLAIN)
        # With the tool's description, the name comes from a list of the tools, and not from a call.
        return bool(self.first_call) or (NAME in turn and sample.TOOLS[0]["function"]["description"] not in turn)

    @property
    def prints_messages_as_data(self) -> bool:
        """Whether an answer is printed inside a JSON object. Such a template does not show what the model writes."""
        return "}" in self._replies.of(ANSWER).partition(ANSWER["content"])[2]

    @cached_property
    def prints_two_calls(self) -> bool:
        return self.calls(PLAIN, PLAIN).count(PLAIN["Qa"]) == 2

    @property
    def forgets_escapes(self) -> bool:
        """Whether the template puts strings in quotes without escaping them, which no format could read back."""
        return any(f"{quote}{AWKWARD['Qa']}{quote}" in self.calls(AWKWARD) for quote in "\"'")

    def unread_probes(self, format_: ToolFormat) -> Iterator[str]:
        """Yield each printed sample that the format fails to parse back. A template may leave out null arguments."""
        probes: list[list[JsonObject]] = [[PLAIN], [{}], [_OTHER_TYPES], [NESTED], [AWKWARD]]
        if self.prints_two_calls:
            probes.append([PLAIN, PLAIN])
        for calls in probes:
            text = self.calls(*calls)
            shown = [{key: value for key, value in call.items() if key in text or value is not None} for call in calls]
            is_unreadable = calls == [AWKWARD] and self.forgets_escapes
            if not (is_unreadable or reads(format_, text, shown)):
                yield text

    def reads_answer(self, format_: ToolFormat) -> bool:
        """Return whether the format removes all the markup around a plain answer."""
        text = self._skip_empty_reasoning(self._replies.of(ANSWER))
        parser = Parser(format_, ParseOptions(tools=[Tool(NAME)]))
        return Reply.of(parser.feed(text) + parser.finish()).content.strip() == str(ANSWER["content"])

    def _find_preamble(self) -> None:
        """Set `preamble_markup` and `lead`, by comparing a call that follows a remark with one that stands alone."""
        plain = self._skip_empty_reasoning(self._replies.of(CALLING))
        before, remark, after = self._replies.of(CALLING | {"content": _REMARK}).partition(_REMARK)
        if not remark or NAME not in after:  # the template prints no text before a call
            return
        opener = self._skip_empty_reasoning(before)
        answer_opener, closer = self.framing.answer or ("", "")
        if opener and plain.startswith(opener) and after.strip() == plain.removeprefix(opener).strip():
            closer = closer or first_literal(after)  # it prints these tags even where there is no text
            self._empty_preamble = opener + closer
            self.preamble_markup = () if opener == answer_opener else (opener, closer)
        elif opener and opener != answer_opener:
            self.preamble_markup = (opener,)
        block = plain.removeprefix(self._empty_preamble).strip()  # the calls alone
        if after.rstrip().endswith(block):
            self.lead = after.rstrip().removesuffix(block).removeprefix(closer)

    def _skip_empty_reasoning(self, text: str) -> str:
        """Drop the empty reasoning that some templates print at the start of each turn."""
        if self.framing.reasoning:
            opener, closer = self.framing.reasoning
            rest = text.lstrip().removeprefix(opener).lstrip()
            text = rest.removeprefix(closer) if rest.startswith(closer) else text
        return text.lstrip()


def reads(format_: ToolFormat, text: str, calls: list[JsonObject]) -> bool:
    """Return whether the text parses to just these calls. Recovery is off, or it would accept other formats' calls."""
    tool = Tool(NAME, parameters=_schema_of(calls[0]))
    parser = Parser(format_, ParseOptions(tools=[tool], end_markers=format_.stop_tokens, recover=False))
    reply = Reply.of(parser.feed(text) + parser.finish())
    try:
        parsed = [(call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in reply.calls]
    except ValueError:
        return False
    expected = [(NAME, json.dumps(arguments, sort_keys=True)) for arguments in calls]
    return not reply.content.strip() and parsed == expected


def _schema_of(value: Any) -> JsonObject:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema_of(item) for key, item in value.items()}}
    return {"type": type_of(value)}
