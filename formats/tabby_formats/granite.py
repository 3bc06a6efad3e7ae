"""IBM's Granite 3.0 to 3.3. Granite 4 uses the `hermes` format.

<|tool_call|>[{"name": "get_tide", "arguments": {"port": "Brest"}}]
"""

from tabby_core.api import Call, Envelope, ToolFormat, Wrapper, hookimpl

GRANITE = ToolFormat(
    "granite",
    aliases=("granite3",),
    wrapper=Wrapper(open=("<|tool_call|>", "["), close=("]",)),
    call=Call(Envelope()),
    separator=", ",
    reasoning=("<think>", "</think>"),
    stop_tokens=("<|end_of_text|>",),
    architectures=("Granite",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [GRANITE]
