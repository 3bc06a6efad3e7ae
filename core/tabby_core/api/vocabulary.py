"""The words in which a format says how its model writes a call.

A plain string is a literal. Whitespace at its ends is layout: the writer writes it, a forced call has it, and the
parser takes any amount there, or none.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Spelling:
    """How values are written. The parser also takes JSON and Python literals wherever it takes these."""

    python: bool = False  # True, False, None, either quote, and Python's escapes
    raw_quote: str = ""  # strings stand between two of these, with nothing escaped
    bare_keys: bool = False
    compact: bool = False  # no space after a comma or colon
    quotes_all: bool = False  # an argument of any type may stand in raw quotes, so the schema says which are strings


JSON = Spelling()
PYTHON = Spelling(python=True)


@dataclass(frozen=True)
class Name:
    """The tool's name. A prefix, and a number after `counter`, are written, and optional when read."""

    prefix: str = ""
    counter: str = ""


@dataclass(frozen=True)
class Id:
    """A call id that the model makes up."""

    pattern: str = "[A-Za-z0-9]{1,32}"


@dataclass(frozen=True)
class Index:
    """The call's number within its reply, counted from `start`. The parser takes any number."""

    start: int = 0


@dataclass(frozen=True, init=False)
class Maybe:
    """Parts that some models of a family leave out."""

    parts: tuple[Part, ...]
    written: bool

    def __init__(self, *parts: Part, written: bool = True) -> None:
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "written", written)


@dataclass(frozen=True)
class Object:
    """Arguments as one object: `{"city": "Oslo"}`."""

    values: Spelling = JSON


@dataclass(frozen=True)
class Keywords:
    """Arguments as in a function call: `(city="Oslo")`."""

    values: Spelling = PYTHON


@dataclass(frozen=True)
class Envelope:
    """Name and arguments in one JSON object, under these keys. With `id`, the model may add an id at the end."""

    name: str = "name"
    arguments: str = "arguments"
    id: str = ""
    id_first: bool = False  # the id comes before the name instead
    values: Spelling = JSON


@dataclass(frozen=True)
class Parameters:
    """Each argument between tags. A string is raw text, so the request's schema says which values are strings."""

    key: tuple[str, str]
    value: tuple[str, str]
    _: KW_ONLY
    frame: str = ""  # stands once at each end of a value, and is no part of it
    gap: str = ""  # whitespace that some models put after a key and after a value
    values: Spelling = JSON  # of those that are no strings
    json_opener: str = ""  # opens a value that is JSON; `value` then opens only strings. {type} in it names the type
    cdata: bool = False  # a string may stand in <![CDATA[ and ]]>


@dataclass(frozen=True)
class Elements:
    """Each argument in tags that are named after its key: `<city>Oslo</city>`. The schema gives the types."""

    open: tuple[str, str] = ("<", ">")  # what stands before and after the key
    close: tuple[str, str] = ("</", ">")
    _: KW_ONLY
    item: str = ""  # if set, objects and arrays are nested tags, and this names an array's items; if not, they are JSON
    gap: str = ""  # whitespace after each argument


Body: TypeAlias = Object | Keywords | Envelope | Parameters | Elements
Part: TypeAlias = str | Name | Id | Index | Maybe | Body


@dataclass(frozen=True, init=False)
class Call:
    """One call: its head, one body that holds the arguments, and the literals that close it."""

    head: tuple[Part, ...]
    body: Body
    tail: tuple[Part, ...]

    def __init__(self, *parts: Part) -> None:
        bodies = [(index, part) for index, part in enumerate(parts) if isinstance(part, Body)]
        if len(bodies) != 1:
            raise ValueError(
                f"a Call needs one Object, Keywords, Envelope, Parameters or Elements, and has {len(bodies)}"
            )
        ((index, body),) = bodies
        object.__setattr__(self, "head", parts[:index])
        object.__setattr__(self, "body", body)
        object.__setattr__(self, "tail", parts[index + 1 :])


@dataclass(frozen=True)
class Wrapper:
    """What stands around all the calls of a reply or, if not `shared`, around each."""

    open: tuple[str | Maybe, ...]
    close: tuple[str | Maybe, ...]
    shared: bool = True


@dataclass(frozen=True, kw_only=True)
class Messages:
    """The whole reply is a series of messages: `start`, a header, `body`, text, `end`.

    The prompt has written the first `start`. A header that holds `reasoning` marks reasoning. If the `Call` has no
    name of its own, a header with a `recipient` marks a call to it. All else is content.
    """

    start: str
    body: str
    end: str
    recipient: str
    reasoning: str  # a header, as are the next three
    content: str
    preamble: str  # of content that comes before a call
    calls: tuple[tuple[Part, ...], ...]  # each form that a call's header takes; the first is written
