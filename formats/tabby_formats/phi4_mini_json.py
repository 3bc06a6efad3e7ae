"""Phi-4-mini and FireFunction, whose prompts ask for a plain word as the marker.

functools[{"name": "get_tide", "arguments": {"port": "Brest"}}]
"""

from tabby_core.api import Call, Envelope, ToolFormat, Wrapper, hookimpl

PHI4_MINI_JSON = ToolFormat(
    "phi4_mini_json",
    aliases=("phi4_mini", "firefunction"),
    wrapper=Wrapper(open=("functools", "["), close=("]",)),
    call=Call(Envelope()),
    separator=", ",
    stop_tokens=("<|end|>", "<|eot_id|>"),
    architectures=("Phi3",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [PHI4_MINI_JSON]
