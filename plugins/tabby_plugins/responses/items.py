"""The kinds of item in a response's `output`, and the stream events that open, extend and close each."""

import itertools
import secrets
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import msgspec

from tabby_core.api import JsonObject, TokenLogprob, seal_reasoning, sse
from tabby_plugins.common.custom_tools.input_decoder import CustomInputDecoder
from tabby_plugins.responses.tools import ClientTool

Status = Literal["in_progress", "completed", "incomplete"]

_encode = msgspec.json.Encoder().encode


class EventBuffer:
    """Encodes and numbers the server-sent events of one stream, and holds them until the next write."""

    def __init__(self) -> None:
        self.item_indexes = itertools.count()  # each output item takes the next
        self._count = 0
        self._held: list[bytes] = []

    def add(self, kind: str, **fields: object) -> None:
        self._held.append(sse({"type": kind, "sequence_number": self._count, **fields}, kind))
        self._count += 1

    def add_delta(self, template: bytes, text: str) -> None:
        self._held.append(template % (self._count, _encode(text)))
        self._count += 1

    def take(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)

    @staticmethod
    def delta_template(kind: str, **fields: object) -> bytes:
        """Return a template for an item's delta events. They differ only in number and text, so it is encoded once."""
        return sse({"type": kind, **fields}, kind).removesuffix(b"}\n\n") + b',"sequence_number":%d,"delta":%b}\n\n'


class OutputItem(ABC):
    """One output item while it is being written. `open`, `extend` and `close` add its events to the stream."""

    id_prefix: ClassVar[str]
    topic: ClassVar[str]  # its text comes in events named TOPIC.delta and TOPIC.done
    part_place: ClassVar[JsonObject] = {}  # which of its parts those events name, if it has parts
    delta_fields: ClassVar[JsonObject] = {}

    def __init__(self, frames: EventBuffer) -> None:
        self._frames = frames
        self._index = next(frames.item_indexes)
        self._id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._place: JsonObject = {"item_id": self._id, "output_index": self._index, **self.part_place}
        self._template = frames.delta_template(f"{self.topic}.delta", **self._place, **self.delta_fields)
        self._pieces: list[str] = []

    def open(self) -> None:
        self._frames.add("response.output_item.added", output_index=self._index, item=self._whole("", "in_progress"))

    def extend(self, text: str) -> None:
        self._pieces.append(text)
        self._frames.add_delta(self._template, text)

    def close(self, status: Status) -> JsonObject:
        text = "".join(self._pieces)
        self._end_text(text)
        item = self._whole(text, status)
        self._frames.add("response.output_item.done", output_index=self._index, item=item)
        return item

    def so_far(self) -> JsonObject:
        return self._whole("".join(self._pieces), "incomplete")

    def _whole(self, text: str, status: Status) -> JsonObject:
        return {"id": self._id, "status": status} | self._fields(text)

    @abstractmethod
    def _fields(self, text: str) -> JsonObject:
        """Return the fields of this kind of item, given its text."""

    @abstractmethod
    def _end_text(self, text: str) -> None:
        """Add the events that say that the text is complete."""


class _Prose(OutputItem):
    """An item whose text is held in a single content part."""

    part_topic: ClassVar[str] = "response.content_part"
    part_place = {"content_index": 0}

    def open(self) -> None:
        super().open()
        self._frames.add(f"{self.part_topic}.added", **self._place, part=self._part(""))

    def _end_text(self, text: str) -> None:
        part = self._part(text)
        text_fields = {key: part[key] for key in ("text", "logprobs") if key in part}
        self._frames.add(f"{self.topic}.done", **self._place, **text_fields)
        self._frames.add(f"{self.part_topic}.done", **self._place, part=part)

    @abstractmethod
    def _part(self, text: str) -> JsonObject: ...


class ReasoningItem(_Prose):
    """The model's reasoning. With `sealed`, the item also carries it as `encrypted_content`."""

    id_prefix = "rs"
    topic = "response.reasoning_text"

    def __init__(self, frames: EventBuffer, *, sealed: bool) -> None:
        super().__init__(frames)
        self._sealed = sealed

    def _part(self, text: str) -> JsonObject:
        return {"type": "reasoning_text", "text": text}

    def _fields(self, text: str) -> JsonObject:
        fields = {"type": "reasoning", "summary": [], "content": [self._part(text)] if text else []}
        return fields | ({"encrypted_content": seal_reasoning(text)} if text and self._sealed else {})


class SummarisedReasoningItem(ReasoningItem):
    """Reasoning that is repeated as its own summary, for clients that show only summaries. It streams as a summary."""

    topic = "response.reasoning_summary_text"
    part_topic = "response.reasoning_summary_part"
    part_place = {"summary_index": 0}

    def _part(self, text: str) -> JsonObject:
        return {"type": "summary_text", "text": text}

    def _fields(self, text: str) -> JsonObject:
        parts = {"summary": [self._part(text)], "content": [super()._part(text)]} if text else {}
        return super()._fields(text) | parts


class MessageItem(_Prose):
    """The text of the answer."""

    id_prefix = "msg"
    topic = "response.output_text"
    delta_fields = {"logprobs": []}

    def __init__(self, frames: EventBuffer) -> None:
        super().__init__(frames)
        self.precedes_call = False  # it is then commentary, which clients do not parse as the structured answer
        self._logprobs: list[JsonObject] = []

    def extend_scored(self, text: str, tokens: list[TokenLogprob]) -> None:
        logprobs = [token.as_json() for token in tokens]
        self._pieces.append(text)
        self._logprobs += logprobs
        self._frames.add(f"{self.topic}.delta", **self._place, delta=text, logprobs=logprobs)

    def _part(self, text: str) -> JsonObject:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _fields(self, text: str) -> JsonObject:
        fields = {"type": "message", "role": "assistant", "content": [self._part(text)] if text else []}
        return fields | ({"phase": "commentary"} if self.precedes_call else {})


class CallItem(OutputItem):
    """A call of a function tool. Its text is the JSON of the arguments."""

    id_prefix = "fc"
    topic = "response.function_call_arguments"
    kind: ClassVar[str] = "function_call"
    text_key: ClassVar[str] = "arguments"

    def __init__(self, frames: EventBuffer, call_id: str, client_tool: ClientTool) -> None:
        super().__init__(frames)
        self._call = {"type": self.kind, "call_id": call_id, "name": client_tool.name}
        if client_tool.namespace:
            self._call["namespace"] = client_tool.namespace

    def _fields(self, text: str) -> JsonObject:
        return self._call | {self.text_key: text}

    def _end_text(self, text: str) -> None:
        self._frames.add(f"{self.topic}.done", **self._place, name=self._call["name"], **{self.text_key: text})


class CustomCallItem(CallItem):
    """A call of a custom tool. Its text is the tool's free-text input."""

    id_prefix = "ctc"
    topic = "response.custom_tool_call_input"
    kind = "custom_tool_call"
    text_key = "input"

    def __init__(self, frames: EventBuffer, call_id: str, client_tool: ClientTool) -> None:
        super().__init__(frames, call_id, client_tool)
        self._reader = CustomInputDecoder()

    def extend(self, text: str) -> None:
        if more := self._reader.feed(text):
            super().extend(more)

    def close(self, status: Status) -> JsonObject:
        if status != "completed":
            # Partial input is dropped. A client rejects unclosed JSON, but it would run half a patch or command.
            self._pieces.clear()
        elif rest := self._reader.finish():
            super().extend(rest)
        return super().close(status)
