"""Gemma 4. Keys have no quotes. A string stands between two <|"|> markers, with nothing escaped.

<|tool_call>call:get_tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>
"""

from tabby_core.api import Call, Name, Object, Spelling, ToolFormat, hookimpl

GEMMA4 = ToolFormat(
    "gemma4",
    call=Call(
        "<|tool_call>",
        "call:",
        Name(),
        Object(Spelling(raw_quote='<|"|>', bare_keys=True, compact=True)),
        "<tool_call|>",
    ),
    reasoning=("<|channel>thought", "<channel|>"),
    stop_tokens=("<turn|>", "<|tool_response>", "<eos>"),
    architectures=("Gemma4",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [GEMMA4]
