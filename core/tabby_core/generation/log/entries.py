"""One line of the generation log. Raise `VERSION` for a change that an older reader would misunderstand."""

import dataclasses
from typing import Any

from msgspec import Struct

from tabby_core.api import JsonObject, Start, Tool, ToolFormat, Usage, vocabulary

VERSION = 1

# These hold functions or paths, which only an installed format can have.
_CODE_FIELDS = ("ids", "history", "templates", "parser")


class Reasoning(Struct, frozen=True):
    """How a model's reasoning was told from its answer."""

    extractor: str
    opener: str
    closer: str


class Parsing(Struct, frozen=True, kw_only=True):
    """All that decided how a chat reply was parsed."""

    format: str | None
    format_answer: tuple[str, str] | None = None  # the answer's tags, which a model may add to an installed format
    lacks_frame: bool = False  # nothing stood around values, even if the installed format has newlines there
    derived_format: JsonObject | None = None  # the whole format, if it came from the template and from no plugin
    reasoning: Reasoning | None = None
    start: Start = "closed"  # whether the prompt left the model in its reasoning
    hide_reasoning: bool = False
    reply_prefix: str = ""  # the start of the reply that the prompt held, from the client or from a forced call
    tools: tuple[Tool, ...] = ()
    options: JsonObject = {}  # the other fields of the parser's `ParseOptions`
    call_required: bool = False
    stop_after_call: bool = False
    call_ids: tuple[str, ...] = ()  # the ids that the server made up for the calls, in order


class LoggedGeneration(Struct, frozen=True, kw_only=True):
    """One generation. A request has an entry for each of its choices, and for each try of a choice."""

    version: int
    request_id: str
    index: int = 0  # which of its request's choices it is
    attempt: int = 1  # which try of that choice it is; each but the last has the outcome "rejected"
    time: str  # when it ended
    key_name: str = ""
    model: str
    outcome: str
    error: str | None = None
    usage: Usage
    cut_off: bool = False  # the output was ended from outside, such as by the token limit
    stop: tuple[str, ...] = ()
    prompt: str
    output: str
    parsing: Parsing | None  # None for a prompt without a chat template, whose output is not parsed


def format_as_data(format_: ToolFormat) -> JsonObject:
    names = (field.name for field in dataclasses.fields(format_) if field.name not in _CODE_FIELDS)
    return {name: _as_data(getattr(format_, name)) for name in names}


def format_from_data(data: JsonObject) -> ToolFormat:
    return ToolFormat(**{name: _from_data(value) for name, value in data.items()})


def _as_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return list(map(_as_data, value)) if isinstance(value, tuple | list) else value


def _from_data(value: Any) -> Any:
    """Undo `_as_data`. An object's "type" names one of the classes in `vocabulary` that describe a format."""
    if isinstance(value, list):
        return tuple(map(_from_data, value))
    if not isinstance(value, dict):
        return value
    class_ = getattr(vocabulary, value["type"], None)
    if not (isinstance(class_, type) and dataclasses.is_dataclass(class_)):
        raise ValueError(f"{value['type']!r:.40} is not a word of the vocabulary")
    fields = {name: _from_data(item) for name, item in value.items() if name != "type"}
    if class_ is vocabulary.Call:  # this class and the next take their parts as positional arguments
        return vocabulary.Call(*fields["head"], fields["body"], *fields["tail"])
    if class_ is vocabulary.Maybe:
        return vocabulary.Maybe(*fields["parts"], written=fields["written"])
    return class_(**fields)
