"""OpenAI's gpt-oss. The reply is a series of messages, shown here on separate lines:

<|channel|>analysis<|message|>Look it up.<|end|>
<|start|>assistant<|channel|>commentary to=functions.get_tide <|constrain|>json<|message|>{"port": "Brest"}
"""

from tabby_core.api import Call, Maybe, Messages, Name, Object, ToolFormat, hookimpl

_FUNCTION = Name(prefix="functions.")
_CONTENT_TYPE = Maybe(" ", Maybe("<|constrain|>"), "json")

HARMONY = ToolFormat(
    "harmony",
    messages=Messages(
        start="<|start|>assistant",
        body="<|message|>",
        end="<|end|>",
        recipient="to=",
        reasoning="<|channel|>analysis",
        content="<|channel|>final",
        preamble="<|channel|>commentary",
        calls=(
            ("<|channel|>commentary", " to=", _FUNCTION, _CONTENT_TYPE),  # as the model writes it
            (" to=", _FUNCTION, "<|channel|>commentary", _CONTENT_TYPE),  # as its template prints it
        ),
    ),
    call=Call(Object()),
    parallel=False,
    stop_tokens=("<|call|>", "<|return|>"),
    architectures=("GptOss",),
    switch="harmony",
)


@hookimpl
def tabby_tool_formats() -> list[ToolFormat]:
    return [HARMONY]
