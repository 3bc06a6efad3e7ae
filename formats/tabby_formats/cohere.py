"""Cohere's Command models. The two formats differ only in the tags around an answer.

<|START_THINKING|>Look it up.<|END_THINKING|><|START_ACTION|>[
    {"tool_call_id": "0", "tool_name": "get_tide", "parameters": {"port": "Brest"}}
]<|END_ACTION|>
"""

from dataclasses import replace

from tabby_core.api import Call, Envelope, ToolFormat, Wrapper, hookimpl

COHERE_COMMAND3 = ToolFormat(
    "cohere_command3",
    aliases=("cohere",),
    wrapper=Wrapper(open=("<|START_ACTION|>", "[\n    "), close=("\n]", "<|END_ACTION|>")),
    call=Call(Envelope(name="tool_name", arguments="parameters", id="tool_call_id", id_first=True)),
    separator=",\n    ",
    reasoning=("<|START_THINKING|>", "<|END_THINKING|>"),
    answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    stop_tokens=("<|END_OF_TURN_TOKEN|>",),
    architectures=("Cohere2",),
)
COHERE_COMMAND4 = replace(
    COHERE_COMMAND3,
    name="cohere_command4",
    aliases=(),
    answer=("<|START_TEXT|>", "<|END_TEXT|>"),
    architectures=("Cohere2Moe",),
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [COHERE_COMMAND3, COHERE_COMMAND4]
