"""Renders a conversation into the text of a prompt, with one chat template.

If the template fails on a request, the builder tries again and relies on it for less each time: first with simpler
schemas, then with the tools described in the system message, and last with only plain alternating turns.
"""

import secrets
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, structs

from tabby_core.api import ApiError, Conversation, JsonObject, Message, SetupError
from tabby_core.prompt import tools as tool_text
from tabby_core.prompt.escaping import ControlTokenEscaper, unescaped
from tabby_core.prompt.hidden_rules import HiddenRules
from tabby_core.prompt.history import History, HistoryStyle
from tabby_core.prompt.probe import Probe
from tabby_core.prompt.sandbox import TemplateRefusalError, TemplateTimeoutError
from tabby_core.prompt.template import ChatTemplate
from tabby_core.prompt.traits import Traits, find_traits
from tabby_core.prompt.variables import Variables
from tabby_core.syntax.literals import answer_opener

_OPEN_END = "e" + secrets.token_hex(12)  # stands in for the text of a message to continue; the prompt is cut there


class Rendered(Struct, frozen=True):
    """A rendered prompt, in two parts. In both, control tokens from the client's text are still escaped."""

    head: str  # all that comes before the reply
    reply_prefix: str = ""  # the start of the reply, as the client wrote it
    answering: bool = False  # `head` ends inside the answer, so the model can no longer begin to reason


class PromptBuilder:
    """Builds the prompts of one template. A `ChatSetup` makes it, and worker threads share it."""

    def __init__(
        self,
        probe: Probe,
        plain: ChatTemplate | None,
        style: HistoryStyle,
        variables: Variables,
        prefix_escaper: ControlTokenEscaper,
    ) -> None:
        """`plain` is a separate template for requests without tools. `prefix_escaper` spares the format's markers."""
        self._style = style
        self._reasoning_opener = style.tags[0] if style.tags else None
        self._variables = variables
        self._prefix_escaper = prefix_escaper
        self.traits = self._traits_of(probe)
        self._hidden_rules = HiddenRules(probe)
        self._with_tools = probe.template, self.traits
        self._without_tools = (plain, self._traits_of(Probe(plain))) if plain else self._with_tools

    def build(self, conversation: Conversation, instructions: str = "") -> Rendered:
        """Render the conversation. `instructions` come from the server, and are added to the system message."""
        render = partial(self._render, conversation, instructions)
        messages, reply_prefix = conversation.messages, conversation.response_prefix
        if not conversation.continue_final_message:
            return self._new_reply(render(messages, conversation.add_generation_prompt), reply_prefix)

        final = messages[-1]
        if final.role != "assistant" or final.calls:
            raise ApiError(
                "continue_final_message needs a last message from the assistant, without calls. "
                "End the conversation with such a message, or leave the field out.",
                param="continue_final_message",
            )
        reply_prefix = self._prefix_escaper.text(final.content + reply_prefix)
        opener = self._reasoning_opener
        if opener is not None and final.content.lstrip().startswith(opener):
            head = render(messages[:-1], prompting=True)
            if head.rstrip().endswith(opener):  # the message has that tag itself, so the prompt must not
                head = head.rstrip().removesuffix(opener)
            return Rendered(head, reply_prefix)
        # The template would close the last message. So it prints a stand-in there, and the prompt is cut at that.
        whole = render([*messages[:-1], structs.replace(final, content=_OPEN_END)], prompting=False)
        if _OPEN_END not in whole:
            raise ApiError(
                "the chat template does not print a last message from the assistant, so it cannot be continued. "
                "Send the text in response_prefix instead.",
                param="continue_final_message",
            )
        head, _, _ = whole.rpartition(_OPEN_END)
        return Rendered(head, reply_prefix, answering=True)

    def _new_reply(self, head: str, reply_prefix: str) -> Rendered:
        """Join the prompt and the reply prefix. A prefix of plain text gets the markup that opens an answer."""
        format_ = self._style.format
        opener = answer_opener(format_)
        escaped = self._prefix_escaper.text(reply_prefix)
        if format_ and format_.messages:  # a reply is a series of messages, each with a header
            has_header_end = format_.messages.body in reply_prefix
            names_recipient = reply_prefix.lstrip().startswith(format_.messages.recipient)
            if reply_prefix and not (has_header_end or names_recipient):
                return Rendered(head + opener, escaped, answering=True)
        elif opener:  # the format puts a tag before each answer
            if head.endswith(opener):  # the template has printed it already
                return Rendered(head, escaped, answering=True)
            is_markup = reply_prefix.startswith(("<", "["))
            is_reasoning = self._reasoning_opener is not None and head.rstrip().endswith(self._reasoning_opener.strip())
            if reply_prefix and not (is_markup or is_reasoning):
                return Rendered(head + opener, escaped, answering=True)
        return Rendered(head, escaped)

    def _traits_of(self, probe: Probe) -> Traits:
        """Return the template's traits. If it would print past calls in the wrong syntax, it counts as unable to."""
        style = self._style
        traits = find_traits(probe, style.format, style.tags, self._variables.thinking_on)
        if style.format and not (traits.lists_tools or style.native):  # `native`: it prints calls in that format
            # The server teaches the model that format in the system message, so it must write the past calls too.
            return structs.replace(traits, prints_calls=False, prints_results=False)
        if style.misprints:  # the template asks the model for one syntax, but prints past calls in another
            return structs.replace(traits, prints_calls=False)
        return traits

    def _render(self, conversation: Conversation, instructions: str, messages: list[Message], prompting: bool) -> str:
        """Return the first prompt that one of `_attempts` gives. `prompting` is `add_generation_prompt`."""
        escaper = self._style.escaper
        tools = tool_text.declare(conversation.tools, escaper)
        template, traits = self._with_tools if tools else self._without_tools
        variables = self._variables.of(conversation, escaper)
        schemas = {tool.name: tool.parameters or {} for tool in conversation.tools}
        messages = [self._style.past_calls.as_generated(message, schemas) for message in messages]
        failures = []
        for abilities, declared in _attempts(traits, tools):
            are_listed = bool(declared) and abilities.lists_tools
            described = tool_text.describe(declared, self._style.format) if declared and not are_listed else ""
            system_text = "\n\n".join(filter(None, (described, escaper.text(instructions))))
            history = History(self._style, abilities, messages, system_text, has_tools=are_listed)
            try:
                # Each tool's description gets the rules of its schema that this template does not print.
                listed = list(map(self._hidden_rules.shown, declared)) if are_listed else traits.no_tools
                prompt = template.render(history.messages, listed, add_generation_prompt=prompting, variables=variables)
            except (TemplateTimeoutError, SetupError):  # a probe raises SetupError when it times out
                raise ApiError(
                    "the chat template did not finish within limits.max_render_seconds. "
                    "Shorten the conversation, or raise that limit.",
                    status=500,
                    code="template_timeout",
                ) from None
            except Exception as error:
                failures.append(error)
            else:
                return history.restore(prompt)
        verb = "rejects" if isinstance(failures[0], TemplateRefusalError) else "fails on"
        raise ApiError(f"the chat template {verb} this request: {unescaped(str(failures[0]))}", code="template_error")


def _attempts(traits: Traits, tools: list[JsonObject]) -> Iterator[tuple[Traits, list[JsonObject]]]:
    """Yield traits and tools that ask ever less of the template, because probing cannot foresee every request."""
    listed = [_with_definitions_shown(tool, traits) for tool in tools]
    yield traits, listed
    if tools:
        yield traits, tool_text.without_type_lists(listed)
        yield structs.replace(traits, lists_tools=False), tools
    # The default traits ask only for alternating turns of plain text.
    yield Traits(blank_reasoning=traits.blank_reasoning), tools


def _with_definitions_shown(tool: JsonObject, traits: Traits) -> JsonObject:
    """Return the tool with its `$ref`s expanded, if the template would not print what they refer to."""
    schema = tool["function"]["parameters"]
    prints_targets = traits.prints_root_definition if "$ref" in schema else traits.prints_definitions
    if prints_targets:
        return tool
    return tool | {"function": tool["function"] | {"parameters": tool_text.without_references(schema)}}
