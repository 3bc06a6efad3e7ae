"""The building blocks with which a `ToolFormat` describes how a model writes a tool call.

A plain string is a literal: text that the model writes as it stands. Whitespace at the ends of a literal is only
layout. The server includes it when it writes or forces a call, but the parser accepts any amount there, or none.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Spelling:
    """How a model writes values. Whatever the spelling, the parser also accepts JSON and Python literals."""

    python: bool = False  # values are Python literals: True, False, None, either quote, and Python's escapes
    raw_quote: str = ""  # if set, this text encloses each string, and nothing inside is escaped
    bare_keys: bool = False  # keys have no quotes
    compact: bool = False  # no space follows a comma or colon
    quotes_all: bool = False  # `raw_quote` may enclose an argument of any type, so the schema decides the type


JSON = Spelling()
PYTHON = Spelling(python=True)


@dataclass(frozen=True)
class Name:
    """The place of the tool's name in a call.

    `Name(prefix="functions.", counter=":")` writes `functions.get_tide:0`. The parser also accepts the name without the
    prefix or the number.
    """

    prefix: str = ""  # the text before the name
    counter: str = ""  # if set, this text and the call's number follow the name


@dataclass(frozen=True)
class Id:
    """The place of a call id that the model makes up."""

    pattern: str = "[A-Za-z0-9]{1,32}"  # the regular expression that a grammar enforces for the id


@dataclass(frozen=True)
class Index:
    """The place of the call's number within its reply, counted from `start`. The parser accepts any number."""

    start: int = 0


@dataclass(frozen=True, init=False)
class Maybe:
    """Optional parts, which some models of a family leave out. The parser and the grammar accept both forms."""

    parts: tuple[Part, ...]  # the first must be a literal
    written: bool  # whether the server includes the parts when it writes a call

    def __init__(self, *parts: Part, written: bool = True) -> None:
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "written", written)


@dataclass(frozen=True)
class Object:
    """A call body that gives the arguments as one object: `{"city": "Oslo"}`."""

    values: Spelling = JSON


@dataclass(frozen=True)
class Keywords:
    """A call body that gives the arguments as in a Python function call: `(city="Oslo")`."""

    values: Spelling = PYTHON


@dataclass(frozen=True)
class Envelope:
    """A call body that is one JSON object with both name and arguments: `{"name": "f", "arguments": {}}`."""

    name: str = "name"  # the key of the tool's name
    arguments: str = "arguments"  # the key of the arguments
    id: str = ""  # if set, the model may add a call id under this key, at the end
    id_first: bool = False  # if true, the id comes before the name instead
    values: Spelling = JSON


@dataclass(frozen=True)
class Parameters:
    """A call body with each key and each value between fixed tags: `<key>city</key><value>Oslo</value>`.

    Strings have no quotes, so the tool's schema decides whether a value such as 42 is a string or a number.
    """

    key: tuple[str, str]  # the tags before and after a key
    value: tuple[str, str]  # the tags before and after a value; the first may be empty
    _: KW_ONLY
    frame: str = ""  # text, such as a newline, that stands once at each end of a value and is not part of it
    gap: str = ""  # whitespace that some models put after a key and after a value
    values: Spelling = JSON  # how values other than strings are written
    # If set, this tag opens a value that is JSON, and the first tag of `value` opens only strings. "{type}" in it
    # stands for the value's JSON type.
    json_opener: str = ""
    cdata: bool = False  # if true, a string may be enclosed in <![CDATA[ and ]]>


@dataclass(frozen=True)
class Elements:
    """A call body with each argument in tags named after its key: `<city>Oslo</city>`. The schema decides its type."""

    open: tuple[str, str] = ("<", ">")  # the text before and after the key in the opening tag
    close: tuple[str, str] = ("</", ">")  # the same for the closing tag
    _: KW_ONLY
    # If set, objects and arrays are written as nested tags, and this is the tag name of an array's items. If not, they
    # are written as JSON.
    item: str = ""
    gap: str = ""  # the whitespace after each argument


Body: TypeAlias = Object | Keywords | Envelope | Parameters | Elements
Part: TypeAlias = str | Name | Id | Index | Maybe | Body


@dataclass(frozen=True, init=False)
class Call:
    """The syntax of one call, as its parts in order: `Call("<call>", Name(), Object(), "</call>")`."""

    head: tuple[Part, ...]  # the parts before the body
    body: Body  # exactly one part is the body, which holds the arguments
    tail: tuple[Part, ...]  # the parts after it, which must be literals

    def __init__(self, *parts: Part) -> None:
        bodies = [(index, part) for index, part in enumerate(parts) if isinstance(part, Body)]
        if len(bodies) != 1:
            message = f"a Call needs one Object, Keywords, Envelope, Parameters or Elements, and has {len(bodies)}"
            raise ValueError(message)
        ((index, body),) = bodies
        object.__setattr__(self, "head", parts[:index])
        object.__setattr__(self, "body", body)
        object.__setattr__(self, "tail", parts[index + 1 :])


@dataclass(frozen=True)
class Wrapper:
    """The text around all the calls of a reply. If `shared` is false, it stands around each call instead."""

    open: tuple[str | Maybe, ...]
    close: tuple[str | Maybe, ...]
    shared: bool = True


@dataclass(frozen=True, kw_only=True)
class Messages:
    """The syntax of a model whose whole reply is a series of messages, as in OpenAI's Harmony format.

    Each message is `start`, a header, `body`, the text, and `end`. The prompt already ends with the first `start`. A
    message is reasoning if its header contains `reasoning`. If the format's `Call` has no name of its own, a message
    whose header contains `recipient` is a call. Every other message is content.
    """

    start: str
    body: str
    end: str
    recipient: str  # the text before a tool's name in a header, such as "to="
    reasoning: str  # the header of reasoning
    content: str  # the header of the answer
    preamble: str  # the header of content that comes before a call
    calls: tuple[tuple[Part, ...], ...]  # every form that a call's header may take; the server writes the first
