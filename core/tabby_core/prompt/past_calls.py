"""Remembers the exact text of recent replies with calls, so that the next prompt can repeat it.

Clients decode a call's arguments and encode them again, which changes whitespace, key order and numbers. A prompt with
the changed text would miss the engine's prefix cache from there on.
"""

import threading
from collections.abc import Hashable, Mapping, Sequence

import msgspec
from cachetools import LRUCache
from msgspec import Struct, structs

from tabby_core.api import JsonObject, Message, ToolCall
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.runtime.cache_scope import current_scope
from tabby_core.runtime.json_depth import nests_deeper
from tabby_core.runtime.surrogates import without_lone_surrogates
from tabby_core.syntax.parser.values import MAX_DEPTH
from tabby_core.syntax.schema.defaults import differ_only_in_defaults
from tabby_core.syntax.verbatim_json import VerbatimObject, read_number, verbatim_object

REMEMBERED_CHARACTERS = 8_000_000
UNPARSED_KEY = "unparsed_arguments"

_ENTRY_COST = 300  # the overhead of one cached call, counted in characters
_DECODER = msgspec.json.Decoder(float_hook=read_number)
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Generated(Struct, frozen=True):
    """A reply with calls, as the model wrote it."""

    calls: tuple[ToolCall, ...]
    content: str
    text: str  # the raw text after the reasoning; kept only if the template does not print calls
    thought: str = ""  # the raw text before the reasoning's closing tag; kept for the same templates

    @property
    def weight(self) -> int:
        of_calls = sum(len(call.arguments) + _ENTRY_COST for call in self.calls)
        return len(self.text) + len(self.thought) + len(self.content) + of_calls


class PastCalls:
    """A bounded cache of recent replies, by call id. The event loop adds to it, and worker threads read it."""

    def __init__(self, escaper: ControlTokenEscaper) -> None:
        self._escaper = escaper
        # A reply is stored under each of its calls' ids. A key has the cache scope too, as some ids can be guessed.
        self._replies: LRUCache[Hashable, Generated] = LRUCache(REMEMBERED_CHARACTERS, lambda reply: reply.weight)
        self._lock = threading.Lock()

    def remember(self, reply: Generated) -> None:
        if reply.weight <= self._replies.maxsize:
            with self._lock:
                self._replies.update(dict.fromkeys(((current_scope(), call.id) for call in reply.calls), reply))

    def _reply_with(self, call: ToolCall) -> Generated | None:
        with self._lock:  # a read reorders the cache
            return self._replies.get((current_scope(), call.id))

    def as_generated(self, message: Message, schemas: Mapping[str, JsonObject]) -> Message:
        """Return the message with its calls as the model wrote them, if the client changed only default values."""
        if not any(map(self._reply_with, message.calls)):
            return message
        return structs.replace(message, calls=tuple(self._as_generated(call, schemas) for call in message.calls))

    def _as_generated(self, call: ToolCall, schemas: Mapping[str, JsonObject]) -> ToolCall:
        generated = self._generated(call)
        if generated is None or generated == call or generated.name != call.name:
            return call
        written, returned = _as_object(generated.arguments), _as_object(call.arguments)
        return generated if differ_only_in_defaults(written, returned, schemas.get(call.name, {})) else call

    def _generated(self, call: ToolCall) -> ToolCall | None:
        reply = self._reply_with(call)
        return next((own for own in reply.calls if own.id == call.id), None) if reply else None

    def arguments(self, call: ToolCall) -> JsonObject:
        """Return a call's arguments, with their control tokens escaped.

        If they have no such token and equal those that the model wrote, they are a `VerbatimObject` with its own text.
        """
        arguments = _as_object(call.arguments)
        if self._escaper.suspects(call.arguments):
            escaped = self._escaper.value(arguments)
            if escaped != arguments:
                return dict(escaped)
        generated = self._generated(call)
        if generated is None or not _are_equal(generated, call):
            return arguments
        # Some templates print each argument by itself, so an argument that is an object keeps its own text too.
        texts = _decode_members(generated.arguments)
        members = {
            key: verbatim_object(value, bytes(texts[key]).decode()) if isinstance(value, dict) else value
            for key, value in _as_object(generated.arguments).items()
        }
        return verbatim_object(members, generated.arguments)

    def with_reasoning(self, reasoning: str, raw_text: str, calls: Sequence[ToolCall], tags: tuple[str, str]) -> str:
        """Put the original reasoning before `raw_text`, a result of `text`. Return "" if it is unknown or changed."""
        opener, closer = tags
        reply = self._reply_with(calls[0]) if calls else None
        if reply is None or reply.text != raw_text or not reply.thought.startswith(opener):
            return ""
        is_same = reply.thought.removeprefix(opener).strip() == reasoning.strip()
        return reply.thought + closer + raw_text if is_same else ""

    def text(self, content: str, calls: Sequence[ToolCall]) -> str:
        """Return a reply's original text, or "" if it is unknown, was changed or has a control token in an argument."""
        reply = self._reply_with(calls[0])
        if reply is None or reply.content != content or len(reply.calls) != len(calls):
            return ""
        is_same = all(map(_are_equal, reply.calls, calls))
        # Arguments that needed escaping do not come as a `VerbatimObject`.
        return reply.text if is_same and all(isinstance(self.arguments(call), VerbatimObject) for call in calls) else ""


def _decode(text: str) -> object:
    return _DECODER.decode(without_lone_surrogates(text.encode()))


def _as_object(text: str) -> JsonObject:
    """Decode arguments. Text that is not a JSON object, such as a call that was cut off, goes under `UNPARSED_KEY`."""
    try:
        value = _decode(text) if text.strip() else None
        if isinstance(value, str):  # the arguments were encoded twice
            value = _decode(value) if value.strip() else None
    except (msgspec.DecodeError, RecursionError):
        value = text
    # Each level takes two brackets, so a shorter text needs no check.
    if len(text) > 2 * MAX_DEPTH and nests_deeper(msgspec.json.encode(value, enc_hook=float), MAX_DEPTH):
        value = text  # a template would overflow the stack on so deep a value
    if value is None or value == []:  # PHP and Lua write an empty object as []
        return {}
    return value if isinstance(value, dict) else {UNPARSED_KEY: text}


def _are_equal(generated: ToolCall, returned: ToolCall) -> bool:
    first, second = (_as_object(call.arguments) for call in (generated, returned))
    canonical = {msgspec.json.encode(arguments, order="sorted", enc_hook=float) for arguments in (first, second)}
    return generated.name == returned.name and UNPARSED_KEY not in first and len(canonical) == 1
