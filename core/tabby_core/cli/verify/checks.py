"""The test conversations, and their right replies. All offer the same tools, so the engine reads those only once."""

from collections.abc import Callable
from dataclasses import dataclass

from tabby_core.api import JsonObject, Message, Tool, ToolCall


def _object(**properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
TOOLS = (
    Tool("get_weather", "Get the current weather in a city.", _object(city=_TEXT)),
    Tool("get_time", "Get the current time.", _object()),
    Tool(
        "book_table",
        "Book a table at a restaurant.",
        _object(guests={"type": "integer"}, outdoors={"type": "boolean"}, budget={"type": "number"}),
    ),
    Tool(
        "send_parcel",
        "Send a parcel.",
        _object(address=_object(city=_TEXT, zip=_TEXT), items={"type": "array", "items": _TEXT}),
    ),
    Tool("write_file", "Write text to a file.", _object(path=_TEXT, text=_TEXT)),
)


@dataclass(frozen=True)
class Scenario:
    """One test conversation, and what a correct reply to it contains."""

    name: str
    messages: list[Message]
    calls: tuple[tuple[str, JsonObject], ...] = ()  # the right calls, in any order; a string may come with more text
    answer: Callable[[str], bool] | None = None  # if set, the reply must have no calls, and its text must pass this
    is_essential: bool = False  # no agent can use a model that fails it
    reasons: bool = False  # thinking is turned on, and the reply must contain reasoning
    copied: str = ""  # if set, the argument `text` must be exactly this, apart from a last newline


def _asking(text: str) -> list[Message]:
    return [Message("user", text)]


def _copying(name: str, text: str) -> Scenario:
    question = _asking(f"Write exactly this line to the file a.txt: {text}")
    return Scenario(name, question, (("write_file", {"path": "a.txt", "text": text}),), copied=text)


_OSLO_CALL = ("get_weather", {"city": "Oslo"})
_LIMA_CALL = ("get_weather", {"city": "Lima"})
_UP_TO_A_RESULT = [
    Message("user", "How cold is it in Oslo?"),
    Message("assistant", calls=(ToolCall("call00001", "get_weather", '{"city": "Oslo"}'),)),
    Message("tool", "Snow, -17 C", call_id="call00001"),
]

CHECKS = (
    Scenario("a call", _asking("What is the weather in Oslo?"), (_OSLO_CALL,), is_essential=True),
    Scenario(
        "the choice among tools",
        _asking("Write the word hello to the file a.txt."),
        (("write_file", {"path": "a.txt", "text": "hello"}),),
        is_essential=True,
    ),
    Scenario("no arguments", _asking("What time is it now?"), (("get_time", {}),)),
    Scenario(
        "typed values",
        _asking("Book a table outdoors for 4 guests, with a budget of 62.5."),
        (("book_table", {"guests": 4, "outdoors": True, "budget": 62.5}),),
        is_essential=True,
    ),
    Scenario(
        "nested values",
        _asking("Send a parcel with a book and a lamp to Boston, zip 02134."),
        (("send_parcel", {"address": {"city": "Boston", "zip": "02134"}, "items": ["book", "lamp"]}),),
    ),
    _copying("copies quotes", 'print("1 < 2", d["it\'s"])'),
    _copying("copies backslashes", r"C:\new\tools\w.txt matches \b\w+\.txt"),
    _copying("copies other scripts", "Zürich, Київ, 東京, القاهرة"),
    Scenario(
        "parallel calls",
        _asking("What is the weather in Oslo, and what is it in Lima? Check both at once."),
        (_OSLO_CALL, _LIMA_CALL),
    ),
    Scenario("use of a result", _UP_TO_A_RESULT, answer=lambda text: "17" in text, is_essential=True),
    Scenario(
        "a call after a result",
        [*_UP_TO_A_RESULT, Message("assistant", "It is -17 C."), *_asking("And in Lima?")],
        (_LIMA_CALL,),
    ),
    Scenario("no call for a greeting", _asking("Hello! Please just say hello back."), answer=bool),
    Scenario(
        "no call for a known fact", _asking("What is the capital of France?"), answer=lambda text: "Paris" in text
    ),
    Scenario("reasoning", _asking("What is the weather in Lima?"), (_LIMA_CALL,), reasons=True),
)
