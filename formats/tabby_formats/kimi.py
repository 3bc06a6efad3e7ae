"""Kimi K2 and Kimi Linear. The tool's name appears only inside the call's id. The model writes this on one line:

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.get_tide:0<|tool_call_argument_begin|>{"port": "Brest"}<|tool_call_end|>
<|tool_calls_section_end|>
"""

from tabby_core.api import Call, CallIds, Name, Object, ToolFormat, Wrapper, hookimpl


def _fits(name: str, id_: str) -> bool:
    stem, _, number = id_.rpartition(":")
    return stem == f"functions.{name}" and number.isdecimal()


KIMI = ToolFormat(
    "kimi",
    aliases=("kimi_k2", "kimi_linear"),
    wrapper=Wrapper(open=("<|tool_calls_section_begin|>",), close=("<|tool_calls_section_end|>",)),
    call=Call(
        "<|tool_call_begin|>",
        Name(prefix="functions.", counter=":"),
        "<|tool_call_argument_begin|>",
        Object(),
        "<|tool_call_end|>",
    ),
    # The model imitates the ids in its prompt, so past calls must have ids of this shape.
    ids=CallIds(fits=_fits, spell=lambda name, number: f"functions.{name}:{number}", counted=True),
    reasoning=("<think>", "</think>"),
    stop_tokens=("<|im_end|>",),
    architectures=("Kimi",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [KIMI]
