"""Small conversations, whose rendering shows what a template does."""

import math
from collections.abc import Mapping

from tabby_core.api import JsonObject, SetupError
from tabby_core.prompt.sandbox import TemplateTimeoutError
from tabby_core.prompt.template import ChatTemplate
from tabby_core.syntax.verbatim_json import joinable

NAME = "probe_lookup"
ARGUMENTS: JsonObject = {"city": "Qvalue", "days": 3}
PARAMETERS: JsonObject = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city", "days"],
}
TOOLS: list[JsonObject] = [
    {"type": "function", "function": {"name": NAME, "description": "Qpurpose", "parameters": PARAMETERS}}
]
CALL_ID = "probe0001"  # of the one shape that every template takes


def say(role: str, content: str) -> JsonObject:
    return {"role": role, "content": content}


def call(arguments: JsonObject = ARGUMENTS, id_: str = CALL_ID) -> JsonObject:
    return {"id": id_, "type": "function", "function": {"name": NAME, "arguments": joinable(arguments)}}


QUESTION = say("user", "Qquestion")
FOLLOW_UP = say("user", "Qfollowup")
ANSWER = say("assistant", "Qanswer")
CALLING = say("assistant", "") | {"tool_calls": [call()]}
RESULT = say("tool", "Qresult") | {"tool_call_id": CALL_ID}


class Probe:
    """Renders small conversations with one template, each in the shape that the template needs."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.no_tools: list[JsonObject] | None = None
        self.blank_beside_calls: str | None = ""
        self.needs_system = self.wants_results_in_lists = False
        self._tools: list[JsonObject] | None = TOOLS
        if not self.render(QUESTION, tools=False):
            self.no_tools = []
        if not self.render(QUESTION):
            self._tools = self.no_tools  # it fails on tools, and may still print calls
        # Each of these is adopted only if the template prints something with it that it does not print without.
        if not self.lists_tools():
            self.needs_system = True
            self.needs_system = self.lists_tools()
        # Some templates print calls only beside a null or only beside text, and some print "" as an empty message.
        tag_counts = {}
        for blank in ("", None, " "):
            self.blank_beside_calls = blank
            tag_counts[blank] = written.count("<") if (written := self.written_call()) else math.inf
        self.blank_beside_calls = min(tag_counts, key=lambda blank: tag_counts[blank])
        if not self.keeps(QUESTION, CALLING, RESULT):
            self.wants_results_in_lists = True
            prompt = self.render(QUESTION, CALLING, RESULT)
            self.wants_results_in_lists = RESULT["content"] in prompt and "['Qresult']" not in prompt

    def render(
        self,
        *messages: JsonObject,
        tools: list[JsonObject] | bool = True,
        prompting: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """The empty string if the template fails."""
        listed = tools if isinstance(tools, list) else self._tools if tools else self.no_tools
        shaped = list(map(self._shaped, messages))
        if self.needs_system and listed and messages[0]["role"] not in ("system", "developer"):
            shaped.insert(0, say("system", ""))
        try:
            return self.template.render(shaped, listed, add_generation_prompt=prompting, variables=variables)
        except TemplateTimeoutError:
            raise SetupError("the chat template does not finish, even on a conversation of a few words") from None
        except Exception:
            return ""

    def _shaped(self, message: JsonObject) -> JsonObject:
        if message["role"] == "tool" and self.wants_results_in_lists:
            return message | {"content": [message["content"]]}
        return (
            message | {"content": message["content"] or self.blank_beside_calls} if "tool_calls" in message else message
        )

    def lists_tools(self) -> bool:
        return TOOLS[0]["function"]["description"] in self.render(QUESTION)

    def shows(self, parameters: JsonObject, word: str) -> bool:
        """Whether this word of a tool's schema comes out."""
        tool = {"type": "function", "function": TOOLS[0]["function"] | {"parameters": parameters}}
        return word in self.render(QUESTION, tools=[tool])

    def keeps(self, *messages: JsonObject) -> bool:
        """Whether the text of every message comes out."""
        prompt = self.render(*messages)
        return bool(prompt) and all(message["content"].strip() in prompt for message in messages)

    def written_call(self, id_: str = CALL_ID) -> str:
        """How the template prints a past call, with what surrounds it; or the empty string if it ignores calls."""
        calling, result = CALLING | {"tool_calls": [call(id_=id_)]}, RESULT | {"tool_call_id": id_}
        prompt = self.render(QUESTION, calling, result) or self.render(QUESTION, calling, prompting=False)
        turn = prompt.rpartition(QUESTION["content"])[2].partition(RESULT["content"])[0]
        return turn if ARGUMENTS["city"] in turn else ""
