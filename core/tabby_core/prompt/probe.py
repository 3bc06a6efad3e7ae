"""Renders small sample conversations, called probes, to find out what a chat template does.

The samples' texts are made-up words that begin with Q, such as `Qquestion`, which are easy to find in a prompt.
"""

from collections.abc import Mapping
from copy import copy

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
CALL_ID = "probe0001"  # nine letters and digits, which even the strictest templates accept

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "think")

_BLANK_REASONING: list[JsonObject] = [{}, *({field: ""} for field in REASONING_FIELDS)]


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
    """Renders samples with one template, adapted to what it needs. It never changes, so threads may share it."""

    def __init__(self, template: ChatTemplate) -> None:
        """Find what the template needs before it renders a sample at all. `Traits` then records these answers."""
        self.template = template
        self.no_tools: list[JsonObject] | None = None  # what to pass for no tools; some templates fail on None
        self.blank_beside_calls: str | None = ""  # the content of a turn that has only calls
        self.blank_reasoning: JsonObject = {}  # what a past turn needs if it has no reasoning
        self.needs_system = self.wants_results_in_lists = False
        self._tools: list[JsonObject] | None = TOOLS
        if not self.render(QUESTION, tools=False):
            self.no_tools = []
        if not self.render(QUESTION):
            self._tools = self.no_tools  # the template fails on tools, but it may still print calls
        # Each test renders with the answers before it, and tries its own change on a copy.
        self.blank_reasoning = max(_BLANK_REASONING, key=self._count_past_turns_taken)
        self.needs_system = self._lists_tools_only_with_system()
        self.blank_beside_calls = min(("", None, " "), key=self._faults_of_blank)
        self.wants_results_in_lists = self._prints_results_only_in_lists()

    def _count_past_turns_taken(self, blank_reasoning: JsonObject) -> int:
        """Return how many kinds of past turn the template takes. Some refuse one that has no field for reasoning."""
        trial = copy(self)
        trial.blank_reasoning = blank_reasoning
        return bool(trial.render(QUESTION, ANSWER, FOLLOW_UP)) + bool(trial.render(QUESTION, CALLING, RESULT))

    def _lists_tools_only_with_system(self) -> bool:
        trial = copy(self)
        trial.needs_system = True
        return not self.lists_tools() and trial.lists_tools()

    def _faults_of_blank(self, blank: str | None) -> tuple[bool, bool, int]:
        """Return a sort key for this content of a turn that has only a call. The lowest is the best.

        Some templates print calls only if the content is null, and others only if there is text, or fail on null in an
        earlier turn. Some print "" as an extra, empty message, so of the blanks that work, the one with the fewest tags
        wins.
        """
        trial = copy(self)
        trial.blank_beside_calls = blank
        written = trial.written_call()
        return not written, not trial.render(QUESTION, CALLING, RESULT), written.count("<")

    def _prints_results_only_in_lists(self) -> bool:
        if self.keeps(QUESTION, CALLING, RESULT):
            return False
        trial = copy(self)
        trial.wants_results_in_lists = True
        prompt = trial.render(QUESTION, CALLING, RESULT)
        return RESULT["content"] in prompt and "['Qresult']" not in prompt  # printing the list itself does not count

    def render(
        self,
        *messages: JsonObject,
        tools: list[JsonObject] | bool = True,
        prompting: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Return the prompt, or the empty string if the template fails. `tools=True` lists the sample tool."""
        listed = self._tools if tools else self.no_tools
        if isinstance(tools, list):
            listed = tools
        shaped = list(map(self._shaped, messages))
        if self.needs_system and listed and messages[0]["role"] not in ("system", "developer"):
            shaped.insert(0, say("system", ""))
        try:
            return self.template.render(shaped, listed, add_generation_prompt=prompting, variables=variables)
        except TemplateTimeoutError:
            raise SetupError(
                "the chat template does not finish, even on a conversation of a few words. "
                "Look for an endless loop in it, or set prompt_template to another template."
            ) from None
        except Exception:
            return ""

    def _shaped(self, message: JsonObject) -> JsonObject:
        if message["role"] == "tool" and self.wants_results_in_lists:
            return message | {"content": [message["content"]]}
        if message["role"] == "assistant" and message.keys().isdisjoint(REASONING_FIELDS):
            message = message | self.blank_reasoning
        if "tool_calls" in message:
            return message | {"content": message["content"] or self.blank_beside_calls}
        return message

    def lists_tools(self) -> bool:
        return TOOLS[0]["function"]["description"] in self.render(QUESTION)

    def shows(self, parameters: JsonObject, word: str) -> bool:
        """Return whether `word` is in the prompt for a tool with these parameters."""
        tool = {"type": "function", "function": TOOLS[0]["function"] | {"parameters": parameters}}
        return word in self.render(QUESTION, tools=[tool])

    def keeps(self, *messages: JsonObject) -> bool:
        """Return whether the text of every message is in the prompt."""
        prompt = self.render(*messages)
        return bool(prompt) and all(message["content"].strip() in prompt for message in messages)

    def written_call(self, id_: str = CALL_ID) -> str:
        """Return a past call as the template prints it, with its turn's markup, or else the empty string."""
        calling = CALLING | {"tool_calls": [call(id_=id_)]}
        result = RESULT | {"tool_call_id": id_}
        prompt = self.render(QUESTION, calling, result) or self.render(QUESTION, calling, prompting=False)
        _, _, after_question = prompt.rpartition(QUESTION["content"])
        turn, _, _ = after_question.partition(RESULT["content"])
        return turn if ARGUMENTS["city"] in turn else ""
