"""The types that explain a prompt, a raw output or a list of tools to a person. All places count code points."""

from typing import Literal

from msgspec import Struct

from tabby_core.api.events import Event


class Mark(Struct, frozen=True):
    """The place of a control token or a marker, in a prompt or in raw output."""

    kind: Literal["control", "marker"]  # a tag of the format or of reasoning is a marker, even if it is a control token
    start: int
    end: int


class Fault(Struct, frozen=True):
    """One thing that is wrong with a model's raw output or with a tool.

    | Kind | Meaning |
    |---|---|
    | `broken` | A call leaves its format's syntax |
    | `cut_off` | The output ends inside a call |
    | `unread` | Text that looks like a call was read as text |
    | `choice` | The calls are not those that the request allows or requires |
    | `violation` | An argument does not fit its schema |
    | `tool` | A request with this tool is refused |
    | `schema` | A tool's schema has a mistake |
    """

    kind: Literal["broken", "cut_off", "unread", "choice", "violation", "tool", "schema"]
    message: str
    offset: int | None = None  # the place in the output, if the fault has one
    call: int | None = None  # the index of the call at fault, among the `CallStart` events
    path: tuple[str | int, ...] = ()  # the keys that lead to the value at fault, from the arguments or from the tools


class Diagnosis(Struct, frozen=True, kw_only=True):
    """How a model's raw output is read, and what is wrong with it. `Services.diagnose` returns it."""

    events: list[Event]  # with `Trace` events, and a `Finish` at the end
    marks: list[Mark]
    faults: list[Fault]
    # The other installed formats that read more whole calls in the output than the model's own, the best fit first.
    other_formats: list[str]
