"""FunctionGemma. Some of its templates put every value between <escape> markers, and others only strings.

<start_function_call>call:get_tide{port:<escape>Brest<escape>,days:<escape>2<escape>}<end_function_call>
"""

from tabby_core.api import Call, Name, Object, Spelling, ToolFormat, hookimpl

FUNCTIONGEMMA = ToolFormat(
    "functiongemma",
    call=Call(
        "<start_function_call>",
        "call:",
        Name(),
        Object(Spelling(raw_quote="<escape>", bare_keys=True, compact=True, quotes_all=True)),
        "<end_function_call>",
    ),
    stop_tokens=("<end_of_turn>", "<start_function_response>"),
    architectures=("Gemma3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [FUNCTIONGEMMA]
