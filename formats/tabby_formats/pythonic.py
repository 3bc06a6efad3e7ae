"""Llama 3.2 and 4, with calls in Python. The list has no marker, so it is recognized only at the answer's start.

[get_tide(port="Brest", days=2), get_time()]
"""

from tabby_core.api import Call, Keywords, Name, ToolFormat, Wrapper, hookimpl

PYTHONIC = ToolFormat(
    "pythonic",
    aliases=("llama4_pythonic",),
    wrapper=Wrapper(open=("[",), close=("]",)),
    call=Call(Name(), Keywords()),
    separator=", ",
    at_start=True,
    markup=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<end_of_turn>"),
    architectures=("Llama",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [PYTHONIC]
