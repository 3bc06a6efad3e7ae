"""Llama 3 and 4, with calls in JSON. A call has no marker, so it is recognized only at the start of the answer.

{"name": "get_tide", "parameters": {"port": "Brest"}}
"""

from tabby_core.api import Call, Envelope, ToolFormat, hookimpl

LLAMA3_JSON = ToolFormat(
    "llama3_json",
    aliases=("llama4_json", "llama3", "llama4"),
    call=Call(Envelope(arguments="parameters")),
    at_start=True,
    markup=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
    architectures=("Llama", "Mllama"),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [LLAMA3_JSON]
