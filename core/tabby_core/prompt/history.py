"""Turns a conversation's messages into the dicts that a chat template expects.

The template's `Traits` say what it can print. Whatever it cannot, such as calls, tool results or reasoning, is written
into the text of the messages instead.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from tabby_core.api import JsonObject, Message, ToolCall, ToolFormat
from tabby_core.prompt import turns as rearrange
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.prompt.past_calls import PastCalls
from tabby_core.prompt.traits import Traits, add_reasoning
from tabby_core.prompt.turns import Turn
from tabby_core.syntax.ids import IdIssuer
from tabby_core.syntax.literals import block_opener
from tabby_core.syntax.verbatim_json import joinable, to_json
from tabby_core.syntax.writer import WrittenCall, write_preamble, write_reply

# Some templates drop the text that comes with a call. This mark is put before the call's name, so that `restore` can
# find the call in the prompt and put the text back.
_ANCHOR = "a" + secrets.token_hex(12)
_ANCHORED = re.compile(rf"{_ANCHOR}(\d+)_")


@dataclass(frozen=True)
class HistoryStyle:
    """How one model's past turns are written."""

    format: ToolFormat | None
    native: bool  # whether the template prints calls in that format
    tags: tuple[str, str] | None  # the tags around reasoning
    escaper: ControlTokenEscaper
    past_calls: PastCalls
    misprints: bool = False  # the template asks the model for one syntax, but prints past calls in another


class History:
    """One conversation, reshaped for one template. Render its `messages`, and pass the result to `restore`."""

    def __init__(
        self, style: HistoryStyle, traits: Traits, messages: list[Message], instructions: str, *, has_tools: bool
    ) -> None:
        """`instructions` come from the server, and are added to the end of the first system message."""
        self._style = style
        self._traits = traits
        # Some templates accept only call ids of one shape, so any other id is replaced, the same way each time.
        self._ids = IdIssuer(style.format.ids, stable=True) if style.format and style.format.ids else None
        self._dropped_texts: list[str] = []
        if style.format and style.format.history:  # the format's own function for rewriting the messages
            messages = style.format.history(messages)
        turns = rearrange.pair_results(map(self._escaped, messages))
        has_system = bool(turns) and turns[0].role in ("system", "developer")
        if has_system and instructions:
            turns[0].content += "\n\n" + instructions
        elif not has_system and (instructions or (has_tools and traits.tools_need_system)):
            turns.insert(0, Turn("system", instructions))
        self.messages = [message for turn in self._rearranged(turns) for message in self._printed(turn)]

    def restore(self, prompt: str) -> str:
        """Return the prompt with the text that the template dropped put back before its calls."""
        if not self._dropped_texts:
            return prompt
        format_ = self._style.format
        assert format_
        opener = block_opener(format_)
        pieces = _ANCHORED.split(prompt)  # alternately a piece of the prompt and an anchor's number
        texts = dict(enumerate(self._dropped_texts))
        for index in range(1, len(pieces), 2):
            if text := texts.pop(int(pieces[index]), ""):
                before, marker, after = pieces[index - 1].rpartition(opener)
                preamble = write_preamble(format_, text)  # the text, with the markup that it has before a call
                if format_.messages:  # the opener starts a message, and the text is a message of its own
                    pieces[index - 1] = before + marker + preamble + after
                else:
                    pieces[index - 1] = before + preamble + marker + after
        return "".join(pieces[::2])

    def _escaped(self, message: Message) -> Message:
        """Return the message with its control tokens escaped, and with any reasoning taken out of its content."""
        content, reasoning, tags = message.content, message.reasoning, self._style.tags
        if message.role == "assistant" and tags and not reasoning:
            opener, closer = tags
            if content.lstrip().startswith(opener):
                thought, found_closer, answer = content.lstrip().removeprefix(opener).partition(closer)
                if found_closer:  # the client sent the reasoning back inside the content
                    reasoning, content = thought.strip(), answer.lstrip("\n")
        escape = self._style.escaper.text
        return Message(message.role, escape(content), reasoning and escape(reasoning), message.calls, message.call_id)

    def _rearranged(self, turns: list[Turn]) -> list[Turn]:
        """Move what the template cannot print into plain text. Roles are ordered last, as the other steps add turns."""
        traits, style = self._traits, self._style
        if not traits.prints_calls:
            for turn in turns:
                self._write_calls(turn)
        elif not traits.prints_parallel_calls:
            turns = list(rearrange.one_call_each(turns))
        if traits.reasoning_key is None and style.tags:
            self._inline_reasoning(turns, style.tags)
        if not traits.prints_results:
            turns = list(rearrange.results_as_user(turns))
        # `restore` finds a call by its opener, which a format with `at_start` (calls without a marker) may lack.
        can_restore_text = style.native and style.format and not style.format.at_start
        if traits.prints_calls and not (traits.prints_text_beside_calls or can_restore_text):
            turns = [part for turn in turns for part in _text_before_calls(turn)]
        turns = rearrange.place_instructions(turns, traits)
        if not (traits.prints_calls or traits.prints_results):  # both are in the text by now
            turns = [structs.replace(turn, calls=(), results=[]) for turn in turns]
        return rearrange.alternate(turns, traits)

    def _inline_reasoning(self, turns: list[Turn], tags: tuple[str, str]) -> None:
        """Write reasoning into the content. Like most templates, keep only what follows the last user message."""
        opener, closer = tags
        for turn in reversed(turns):
            if turn.role == "user":
                return
            if turn.reasoning:
                gap = "" if turn.content.startswith("\n") else "\n\n"
                generated = self._style.past_calls.with_reasoning(turn.reasoning, turn.content, turn.calls, tags)
                turn.content = generated or f"{opener}\n{turn.reasoning}\n{closer}{gap}{turn.content}"

    def _write_calls(self, turn: Turn) -> None:
        if not turn.calls:
            return
        calls = [self._written(call) for call in turn.calls]
        if generated := self._style.past_calls.text(turn.content, turn.calls):
            turn.content = generated
        elif self._style.format:
            turn.content = write_reply(self._style.format, turn.content, calls)
        else:
            lines = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
            turn.content = "\n".join(filter(None, (turn.content, *lines)))

    def _written(self, call: ToolCall) -> WrittenCall:
        escaper = self._style.escaper
        name = escaper.text(call.name)
        id_ = self._ids.issue(name, call.id) if self._ids else escaper.text(call.id)
        return WrittenCall(name, joinable(self._style.past_calls.arguments(call)), id_)

    def _printed(self, turn: Turn) -> Iterator[JsonObject]:
        """Yield the template's message for a turn, and then one for each of its results."""
        traits = self._traits
        message: JsonObject = {"role": turn.role, "content": turn.content}
        if turn.role != "assistant":
            yield message
            return
        calls = [self._written(call) for call in turn.calls]
        if calls and traits.prints_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
            if turn.content and not traits.prints_text_beside_calls:  # `restore` puts the text back, at the anchor
                message["content"] = ""
                message["tool_calls"][0]["function"]["name"] = f"{_ANCHOR}{len(self._dropped_texts)}_{calls[0].name}"
                self._dropped_texts.append(turn.content)
            # Templates differ in what they need in place of no text, such as "", None or a space.
            message["content"] = message["content"] or traits.blank_beside_calls
        elif not turn.content:
            message["content"] = traits.blank_reply
        if turn.reasoning and traits.reasoning_key:
            yield add_reasoning(message, traits.reasoning_key, turn.reasoning)
        else:
            yield message | traits.blank_reasoning

        # Most templates match results to calls only by position. So an empty result fills the place of a missing one,
        # if a later call has its result.
        answered = max((index + 1 for index, result in enumerate(turn.results) if result is not None), default=0)
        for call, result in zip(calls[:answered], turn.results, strict=False):
            text = result or ""
            content = [text] if traits.wants_results_in_lists else text
            name = {"name": call.name} if traits.names_results else {}
            yield {"role": "tool", "tool_call_id": call.id, "content": content, **name}


def _text_before_calls(turn: Turn) -> list[Turn]:
    if not (turn.content and turn.calls):
        return [turn]
    return [Turn(turn.role, turn.content, turn.reasoning), Turn(turn.role, calls=turn.calls, results=turn.results)]
